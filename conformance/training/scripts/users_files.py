"""Knows which files outside the scratch folder are the user's, and keeps a copy of each that a script appends to."""

import hashlib
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from conformance.errors import UsageError

from .workspace import Workspace

_BLOCK_BYTES = 2**20


class UsersFiles:
    """A file is the user's unless the script was seen to create it or its folder: a running job may write too."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # On disk, since they hold for all ranks and all runs.
        self._created = workspace.root.with_name("created")
        self._linked = workspace.root.with_name("linked")
        self._copies = workspace.root.with_name("copies")

    def __contains__(self, file: Path) -> bool:
        """An empty file does not count, as it has nothing to lose."""
        try:
            status = file.lstat()
        except OSError:
            return False
        if status.st_size == 0 or not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        if status.st_ctime <= self._workspace.began:  # even if another program has moved it to the script's folder
            return True
        return not any(self._mark_of(place).exists() for place in (file, *file.parents))

    def note_created(self, path: Path) -> None:
        """In a rank, before the script writes to a `path` that is not the user's."""
        if not os.path.isdir(path):
            self._created.mkdir(exist_ok=True)
            self._mark_of(path).touch()

    def note_linked(self, file: Path) -> None:
        """In a rank, before the script makes a hard link to `file`."""
        self._linked.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            self._link_of(file).symlink_to(file)

    def original_of(self, file: Path) -> Path:
        """The user's file to which the script has made `file` a hard link, or else `file`."""
        try:
            return self._link_of(file).readlink()
        except OSError:
            return file

    def keep_copy(self, file: Path) -> None:
        """In a rank, before the script appends to `file`."""
        copy = self._copies / file.relative_to("/")
        with self._workspace.locked():
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                draft = self._copies.with_name("copies-draft")  # a kill must not leave half a copy
                shutil.copyfile(file, draft)
                draft.replace(copy)

    def require_intact(self) -> None:
        """After a run, since no audit event shows `truncate` on an open file. Puts back what was cut."""
        copies = sorted(one for one in self._copies.rglob("*") if one.is_file())
        restored = []
        for copy in copies:
            file = Path("/", copy.relative_to(self._copies))
            if file.is_file() and not _starts_with(file, copy):
                shutil.copyfile(copy, file)
                restored.append(file)
        if restored:
            raise UsageError(
                f"the script truncated {', '.join(map(str, restored))}, outside the scratch folder. "
                "The earlier content is restored: give the script {folder} or a relative path for its output"
            )

    def _mark_of(self, path: Path) -> Path:
        return self._created / hashlib.sha256(bytes(path)).hexdigest()

    def _link_of(self, file: Path) -> Path:
        status = file.lstat()
        return self._linked / f"{status.st_dev}-{status.st_ino}"


def _starts_with(file: Path, start: Path) -> bool:
    with file.open("rb") as whole, start.open("rb") as part:
        while block := part.read(_BLOCK_BYTES):
            if whole.read(len(block)) != block:
                return False
    return True
