"""Keeps processes from outliving their run, whatever session or group they move to. It works only on Linux."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Container
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # prctl(2)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def die_with(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:  # it went before the call
        os._exit(1)


def adopt_orphans() -> None:
    """Descendants that lose their parent become this process's children, and not init's."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def end_children(but: Container[int] = ()) -> None:
    """Kill this process's children. After `adopt_orphans` their children become its own, and are killed in turn."""
    while True:
        children = [pid for pid in _children() if pid not in but]
        if not children:
            return
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found
