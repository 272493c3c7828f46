"""Knows which files had content before the check, and keeps a copy of each that a script appends to."""

import shutil
import stat
from pathlib import Path

from conformance.errors import UsageError

from .workspace import Workspace

_BLOCK_BYTES = 2**20


class EarlierFiles:
    """A file's `ctime` shows its age only until the script touches it. From then on a mark does, for all runs."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = workspace.root.with_name("earlier")

    def has_content(self, file: Path) -> bool:
        try:
            status = file.lstat()
        except OSError:
            return False
        if stat.S_ISREG(status.st_mode) and status.st_size > 0 and status.st_ctime <= self._workspace.began:
            return True
        return self._mark_of(file).is_file()

    def remember(self, file: Path, keeps_copy: bool) -> None:
        """In a rank. The mark is an empty file, or the copy."""
        if not self.has_content(file):
            return
        mark = self._mark_of(file)
        with self._workspace.locked():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
            if keeps_copy and mark.stat().st_size == 0:
                draft = self._folder.with_name("earlier-draft")  # a kill must not leave half a copy
                shutil.copyfile(file, draft)
                draft.replace(mark)

    def require_intact(self) -> None:
        """After a run, since no audit event shows `truncate` on an open file. Puts back what was cut."""
        copies = sorted(one for one in self._folder.rglob("*") if one.is_file() and one.stat().st_size > 0)
        restored = []
        for copy in copies:
            file = Path("/", copy.relative_to(self._folder))
            if file.is_file() and not _starts_with(file, copy):
                shutil.copyfile(copy, file)
                restored.append(file)
        if restored:
            raise UsageError(
                f"the script truncated {', '.join(map(str, restored))}, outside the scratch folder. "
                "The earlier content is restored: give the script {folder} or a relative path for its output"
            )

    def _mark_of(self, file: Path) -> Path:
        return self._folder / file.relative_to("/")


def _starts_with(file: Path, start: Path) -> bool:
    with file.open("rb") as whole, start.open("rb") as part:
        while block := part.read(_BLOCK_BYTES):
            if whole.read(len(block)) != block:
                return False
    return True
