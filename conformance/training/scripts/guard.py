"""In a rank: keeps a script's writes in the scratch folder, and refuses one that would destroy a file outside it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.record.hooks import Hooks, users_line

from .assignment import Assignment
from .users_files import UsersFiles

_ON_THE_NAME = ("rename", "remove", "mkdir")  # these do not follow a link
_CREATING = ("open", "append", "database", "rename", "mkdir")
_DESTROYING = ("open", "rename", "remove", "rmtree")


class FileGuard:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._workspace = assignment, assignment.workspace
        self._users_files = UsersFiles(assignment.workspace)
        self._realpath = os.path.realpath

    def install(self, hooks: Hooks) -> None:
        hooks.wrap(os.path, "realpath", self._resolve_in_scratch)

    def before(self, kind: str, path: Path) -> None:
        """`kind` is that of a `Write`, or "append", "database", "touch" (of metadata), "link", "mkdir" or "rmtree"."""
        self._workspace.make_writable(path, is_opened=kind not in _ON_THE_NAME)
        for file in filter(self._is_outside, self._files_reached(kind, path)):
            if file in self._users_files:
                self._protect(kind, file)
            elif kind in _CREATING:
                self._users_files.note_created(file)
            if kind in ("open", "rename"):
                with self._assignment.written_outside.open("ab") as listing:
                    listing.write(bytes(file) + b"\0")

    def _files_reached(self, kind: str, path: Path) -> list[Path]:
        if kind in _ON_THE_NAME:
            return [Path(self._realpath(path.parent), path.name)]
        if kind == "rmtree":
            return [Path(folder, name) for folder, _, names in os.walk(self._realpath(path)) for name in names]
        return [self._users_files.original_of(Path(self._realpath(path)))]

    def _protect(self, kind: str, file: Path) -> None:
        if kind == "append":
            self._users_files.keep_copy(file)
        elif kind == "link":
            self._users_files.note_linked(file)
        elif kind in _DESTROYING:
            self._assignment.refuse(
                f"the script would overwrite or remove {file} ({users_line()}), outside the scratch folder. "
                "The file is unchanged: give the script {folder} or a relative path for its output"
            )

    def _resolve_in_scratch(self, original: Callable[..., Any], path: Any, **options: Any) -> Any:
        """The scratch folder's links stand for files of its own, so they must not lead the script out of it."""
        real = original(path, **options)
        if not isinstance(real, str) or not Path(os.path.abspath(path)).is_relative_to(self._workspace.root):
            return real
        inside = str(self._workspace.inside(Path(real)))
        return inside if original(inside) == real else real

    def _is_outside(self, file: Path) -> bool:
        """Caches do not count, since libraries rewrite them as they load."""
        if file.is_relative_to(self._workspace.root.parent) or file.is_relative_to(self._assignment.record):
            return False
        folders = [name for name in Path(os.path.relpath(file, self._workspace.working)).parent.parts if name != ".."]
        return not any("cache" in name.lower() or name.startswith((".", "torchinductor_")) for name in folders)


def watch_safetensors(hooks: Hooks, before: Callable[[Any], object]) -> None:
    """It opens its file in compiled code, where no audit event shows it."""

    def write(original: Callable[..., Any], tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        before(filename)
        return original(tensors, filename, *args, **kwargs)

    if importlib.util.find_spec("safetensors") is not None:
        hooks.wrap(importlib.import_module("safetensors"), "serialize_file", write)
    if "safetensors.torch" in sys.modules:  # preloaded, so it has bound the name already
        hooks.wrap(sys.modules["safetensors.torch"], "serialize_file", write)
