"""The folders in which a script runs, so that nothing it writes reaches the user's own.

The user's `/a/b` appears as `ROOT/a/b`. Small files there are copies, and the rest are links, each of which becomes a
copy before the script writes through it. Every run has the same paths, since a checkpoint may hold them.
"""

import fcntl
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from conformance.errors import UsageError

MOST_COPIED_BYTES, MOST_COPIED_FILES = 200_000_000, 10_000  # of a working folder that is copied for each run
_SMALL_BYTES, _MOST_SMALL_FILES = 1_000_000, 500
_LEVELS_ABOVE = 2  # for paths such as ../data


@dataclass(frozen=True)
class Workspace:
    """`working` is the user's working folder. Without `has_folder`, the copy of that takes the script's output."""

    root: Path
    working: Path
    script_folder: Path
    has_folder: bool
    began: float = field(default_factory=time.time)

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    @property
    def output(self) -> Path:
        return self.root.with_name("output") if self.has_folder else self.inside(self.working)

    def require_small(self) -> None:
        if self.has_folder:
            return
        size = files = 0
        for folder, subfolders, names in os.walk(self.working):
            subfolders[:] = [name for name in subfolders if not _is_tooling(Path(folder, name))]
            files += len(names)
            size += sum(Path(folder, name).lstat().st_size for name in names)
            if size > MOST_COPIED_BYTES or files > MOST_COPIED_FILES:
                raise UsageError(
                    f"without {{folder}}, each run gets a copy of {self.working}, and that has more than "
                    f"{MOST_COPIED_BYTES // 10**6} MB or {MOST_COPIED_FILES:,} files: "
                    "pass {folder} to the script as the place for its output, or run from a smaller folder"
                )

    def prepare(self, saved: Path | None) -> None:
        """For a new run. With `saved`, the output folder is as a kill has left it."""
        for folder in (self.root, self.output):
            shutil.rmtree(folder, ignore_errors=True)
        self.output.mkdir(parents=True)
        if saved is not None:
            shutil.copytree(saved, self.output, symlinks=True, dirs_exist_ok=True)
        if self.has_folder or saved is None:
            self._mirror(self.working, whole=not self.has_folder)
        if not self.script_folder.is_relative_to(self.working):
            self._mirror(self.script_folder, whole=False)
        for folder in (self.working, self.script_folder):
            for parent in folder.parents[:_LEVELS_ABOVE]:
                _link_entries(parent, self.inside(parent))

    def _mirror(self, top: Path, whole: bool) -> None:
        waiting, room = deque([top]), MOST_COPIED_FILES * 2 if whole else _MOST_SMALL_FILES
        while waiting:
            folder = waiting.popleft()
            self.inside(folder).mkdir(parents=True, exist_ok=True)
            for entry in sorted(_entries(folder), key=lambda one: one.suffix != ".py"):
                target, room = self.inside(entry), room - 1
                if os.path.lexists(target) or entry == self.root.parent:
                    continue
                if entry.is_dir() and not entry.is_symlink() and not _is_tooling(entry):
                    if whole or len(_entries(entry)) < room:
                        waiting.append(entry)
                        continue
                elif _is_copied(entry, whole, room):
                    shutil.copy2(entry, target)
                    continue
                target.symlink_to(entry)

    def make_writable(self, path: Path, is_opened: bool) -> None:
        """In a rank, before the script writes to `path`: replaces the links on the way there."""
        if not path.is_relative_to(self.root):
            return
        places = [one for one in reversed(path.parents) if one.is_relative_to(self.root)]
        with self.locked():  # another rank may be replacing one of them
            for place in [*places, path] if is_opened else places:
                self._replace_link(place)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.root.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _replace_link(self, place: Path) -> None:
        original = Path("/", place.relative_to(self.root))
        if not place.is_symlink() or place.readlink() != original:
            return
        draft = self.root.with_name("draft")
        if original.is_file():
            shutil.copy2(original, draft)
            draft.replace(place)
        elif original.is_dir():
            _link_entries(original, draft)
            place.unlink()
            draft.rename(place)
        else:
            place.unlink()


def _is_copied(entry: Path, whole: bool, room: int) -> bool:
    if not entry.is_file() or not os.access(entry, os.R_OK):
        return False
    if whole and not entry.is_symlink():
        return True
    return (room > 0 or entry.suffix == ".py") and entry.stat().st_size <= _SMALL_BYTES


def _is_tooling(folder: Path) -> bool:
    return folder.name in (".git", ".tox", "__pycache__", "node_modules") or (folder / "pyvenv.cfg").exists()


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []


def _link_entries(folder: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for entry in _entries(folder)[:MOST_COPIED_FILES]:
        if not os.path.lexists(target / entry.name):
            (target / entry.name).symlink_to(entry)
