"""In a rank: watches the files that a script writes."""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from conformance.record.hooks import Hooks

from .assignment import Assignment
from .guard import FileGuard, watch_safetensors
from .snapshots import Write

_WRITING = os.O_WRONLY | os.O_RDWR
_NO_FOLDER = (None, -1)  # as a dir_fd


class WriteWatch:
    """Shows every write to the guard first, and notes those in the output folder."""

    def __init__(self, assignment: Assignment) -> None:
        self._output = assignment.workspace.output
        self._guard = FileGuard(assignment)
        self.writes: list[Write] = []
        self.appended: set[Path] = set()
        self._own = threading.local()

    def install(self, hooks: Hooks) -> None:
        sys.addaudithook(self._audit)
        hooks.wrap(torch, "save", self._save)  # it opens its file in C++
        hooks.wrap(os, "open", self._open)  # its audit event lacks the dir_fd
        hooks.replace(os, "supports_dir_fd", os.supports_dir_fd | {os.open})  # libraries look it up there
        # Not noted as a write: only the folder shows whether this version of it writes in place or renames.
        watch_safetensors(hooks, partial(self._guarded, "open"))
        self._guard.install(hooks)

    def _save(self, original: Callable[..., Any], content: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        self._note("open", f)
        return original(content, f, *args, **kwargs)

    def _open(self, original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & _WRITING and kwargs.get("dir_fd") is not None:
            self._guarded(_kind_of_open(flags), _at(kwargs["dir_fd"], path))
        return original(path, flags, *args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING:
                self._note(_kind_of_open(args[2]), args[0])
        elif event == "os.rename":
            source = _at(args[2], args[0])
            if os.path.isdir(source) and not os.path.islink(source):
                self._guarded("rmtree", source)  # all files in it go too
            self._note("remove", source)
            self._note("rename", _at(args[3], args[1]))
        elif event == "os.link":
            self._guarded("link", _at(args[2], args[0]))
            self._note("rename", _at(args[3], args[1]))
        elif event == "os.symlink":
            self._note("rename", _at(args[2], args[1]))
        elif event in ("os.remove", "os.rmdir", "shutil.rmtree"):
            if event == "shutil.rmtree":
                self._guarded("rmtree", _at(args[1], args[0]))
            if args[1] in _NO_FOLDER:
                self._note("remove", args[0])
            else:  # mostly a step of an rmtree, which is noted as a whole
                self._guarded("remove", _at(args[1], args[0]))
        elif event in ("os.utime", "os.chmod", "os.chown"):
            self._guarded("touch", _at(args[-1], args[0]))
        elif event == "os.mkdir":
            self._guarded("mkdir", _at(args[2], args[0]))
        elif event == "os.truncate":
            self._guarded("open", args[0])
            self._note("append", args[0])  # in the output folder, it cuts a log back
        elif event == "sqlite3.connect":
            self._note("database", args[0])

    def _guarded(self, kind: str, file: Any) -> Path | None:
        """The absolute path. None for an open file, and for the guard's own writes."""
        if not isinstance(file, str | bytes | os.PathLike) or getattr(self._own, "is_busy", False):
            return None
        self._own.is_busy = True
        try:
            path = Path(os.path.abspath(os.fsdecode(file)))
            self._guard.before(kind, path)
        finally:
            self._own.is_busy = False
        return path

    def _note(self, kind: str, file: Any) -> None:
        path = self._guarded(kind, file)
        if path is not None and path.is_relative_to(self._output):
            path = path.relative_to(self._output)
            if kind in ("append", "database"):
                self.appended.add(path)
            else:
                self.writes.append(Write(time.time_ns(), kind, path))


def _kind_of_open(flags: int) -> str:
    return "append" if flags & os.O_APPEND and not flags & os.O_TRUNC else "open"


def _at(dir_fd: int | None, file: Any) -> Any:
    if dir_fd in _NO_FOLDER or isinstance(file, int):
        return file
    return os.path.join(os.path.realpath(f"/proc/self/fd/{dir_fd}"), os.fsdecode(file))
