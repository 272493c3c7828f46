"""In a rank: keeps a script's writes in the scratch folder, and refuses one that would destroy a file outside it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.record.hooks import Hooks, users_line

from .assignment import Assignment
from .earlier import EarlierFiles


class FileGuard:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._workspace = assignment, assignment.workspace
        self._earlier = EarlierFiles(assignment.workspace)
        self._realpath = os.path.realpath

    def install(self, hooks: Hooks) -> None:
        hooks.wrap(os.path, "realpath", self._resolve_in_scratch)

    def before(self, kind: str, path: Path) -> None:
        """`kind` is that of a `Write`, or "append", "database", "touch" (of metadata), "mkdir" or "rmtree"."""
        self._workspace.make_writable(path, is_opened=kind not in ("rename", "remove", "mkdir"))
        if kind == "mkdir":
            return
        if kind in ("rename", "remove"):
            files = [Path(self._realpath(path.parent), path.name)]
        elif kind == "rmtree":
            files = [Path(folder, name) for folder, _, names in os.walk(self._realpath(path)) for name in names]
        else:
            files = [Path(self._realpath(path))]
        for file in filter(self._is_outside, files):
            if kind in ("append", "database", "touch"):
                self._earlier.remember(file, keeps_copy=kind == "append")
            elif self._earlier.has_content(file):
                self._assignment.refuse(
                    f"the script would overwrite or remove {file} ({users_line()}), outside the scratch folder. "
                    "The file is unchanged: give the script {folder} or a relative path for its output"
                )
            if kind in ("open", "rename"):
                with self._assignment.written_outside.open("ab") as listing:
                    listing.write(bytes(file) + b"\0")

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
