"""Keeps one object on each rank and works on it call by call, so that a hang or a crash is pinned to its phase."""

import math
import os
import pickle
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from ..errors import CannotRun, Failure, RankFailed, UsageError
from ..implementation import ROOT
from ..ranks.launcher import Placement
from ..ranks.world import World, shared_launcher

Held = TypeVar("Held")
Result = TypeVar("Result")

_LOADING_SECONDS = 300  # a short timeout is meant for steps, and must not cut off the import of a large library
# A frame of ours, or of the import system, with its line of source. It tells the user nothing.
_OWN_FRAME = re.compile(rf"^({re.escape(str(ROOT / 'conformance'))}|\S*/importlib)/.*\n?(  .*\n?)?", re.MULTILINE)
_held: Any = None


class Workers(Generic[Held]):
    def __init__(self, size: int, device: str, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout is {timeout!r}: give a positive number of seconds")
        self._size, self._timeout = size, timeout
        self._world = World(shared_launcher(), Placement(str(device)))
        if str(device) != "cpu" and (cards := len(self._world.survey()[0]["cards"])) < size:
            raise CannotRun(f"this needs {size} {device} device(s), and the machine has {cards}")

    def create(self, build: Callable[[], Held]) -> None:
        """Build the object on each rank. The user's modules are imported here."""
        task = partial(_create, _pickled(build), sys.path, os.getcwd())
        try:
            self._world.run(task, self._size, max(self._timeout, _LOADING_SECONDS))
        except RankFailed as error:
            raise UsageError(f"it cannot be loaded: {describe(error.failure)}") from None

    def call(self, function: Callable[[Held], Result]) -> list[Result]:
        """Each rank's `function(its object)`. After `RankFailed` the objects may be gone."""
        return self._world.run(partial(_call, _pickled(function)), self._size, self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._world.close()


def describe(failure: Failure) -> str:
    headline = failure.message if failure.kind in ("error", "mismatch") else f"{failure.kind}: {failure.message}"
    return f"{headline}\n{_OWN_FRAME.sub('', failure.details)}".rstrip()


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} is {value!r}: give a whole number of at least {least}")


def _pickled(function: object) -> bytes:
    import cloudpickle  # the command line imports this module for every command

    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise UsageError(f"an argument cannot be sent to a worker ({error}): create it inside your function") from error


def _create(payload: bytes, path: list[str], folder: str) -> None:
    global _held
    os.chdir(folder)
    sys.path[:0] = [entry for entry in path if entry not in sys.path]
    _held = pickle.loads(payload)()


def _call(payload: bytes) -> Any:
    return pickle.loads(payload)(_held)
