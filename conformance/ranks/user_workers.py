"""Keeps one object on each rank and works on it call by call, so that a hang or a crash is pinned to its phase."""

import pickle
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Generic, Self, TypeVar

from conformance import limits
from conformance.errors import Failure, RankFailed, UsageError
from conformance.loading.locations import ROOT

from . import devices, patches, sending
from .launcher import Placement
from .local import shared_launcher
from .world import World

Held = TypeVar("Held")
Result = TypeVar("Result")

_LOADING_SECONDS = 300  # a short timeout is meant for steps, and must not cut off the import of a large library
# A frame of ours, or of the import system, with its line of source. It tells the user nothing.
_OWN_FRAME = re.compile(rf"^({re.escape(str(ROOT / 'conformance'))}|\S*/importlib)/.*\n?(  .*\n?)?", re.MULTILINE)
_held: Any = None
_usable = lru_cache(maxsize=16)(devices.usable)  # it starts processes on the cards, which takes seconds


class Workers(Generic[Held]):
    """`restarted` workers hash strings differently from others. With `grouped`, one rank has a process group too."""

    def __init__(
        self,
        size: int,
        device: str,
        timeout: float,
        restarted: bool = False,
        grouped: bool = False,
        share_devices: bool = False,
    ) -> None:
        limits.require_count("world_size", size, 1, limits.MOST_RANKS)
        limits.require_timeout("timeout", timeout)
        self._size, self._timeout = size, timeout
        placement = _usable(shared_launcher(), Placement(str(device), shared=bool(share_devices)), size)
        self._world = World(shared_launcher(), placement, restarted, grouped)

    def create(self, build: Callable[[], Held]) -> None:
        """Build the object on each rank. The user's modules are imported here."""
        seconds = max(self._timeout, _LOADING_SECONDS)
        try:
            fresh = self._world.run(partial(_receive, sending.received(build)), self._size, seconds)[0]
            self._world.run(partial(_create, patches.find(fresh)), self._size, seconds)
        except RankFailed as error:
            raise UsageError(f"it cannot be loaded: {describe(error.failure)}") from None

    def call(self, function: Callable[[Held], Result]) -> list[Result]:
        """Each rank's `function(its object)`. After `RankFailed` the objects may be gone."""
        return self._world.run(partial(_call, sending.pickled(function)), self._size, self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._world.close()


def describe(failure: Failure) -> str:
    """The failure for a user to read: its message and its stack, without torchcert's own frames."""
    headline = failure.message
    if failure.kind in ("hang", "crash"):
        headline = f"{failure.kind}: {failure.message}"
    return f"{headline}\n{_OWN_FRAME.sub('', failure.details)}".rstrip()


def _receive(receive: Callable[[], object]) -> patches.Outline:
    global _held
    _held = receive()
    return patches.outline_of_own_modules()


def _create(changed: list[patches.Patch]) -> None:
    global _held
    patches.apply(changed)
    _held = _held()


def _call(payload: bytes) -> Any:
    return pickle.loads(payload)(_held)
