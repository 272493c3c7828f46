"""The interface between a world and whatever starts its workers."""

from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Placement:
    """Where a run computes. `backend` None is the device's usual one. With `shared`, ranks may share a card.

    Workers on the CPU find no card, unless they serve a run on cards and so have `sees_cards`.
    """

    device: str = "cpu"
    backend: str | None = None
    shared: bool = False
    sees_cards: bool = False


@dataclass(frozen=True)
class Rendezvous:
    """How the ranks of one process group meet: in a file, or under a prefix in the store at (host, port)."""

    name: str
    store: tuple[str, int] | None = None


@dataclass(frozen=True)
class WorkerExit:
    """How a worker ended, its last stack, and the tail of its output."""

    status: str
    stack: str = ""
    output: str = ""


class Worker(Protocol):
    connection: Connection

    def record_stack(self) -> None:
        """Have the worker write down where it is, for `end` to return."""

    def pause(self, paused: bool) -> None:
        """Stop or continue the process. An idle process group still polls its sockets a hundred times a second."""

    def end(self) -> WorkerExit:
        """Kill the worker and all that it started."""


class Launcher(Protocol):
    folder: Path  # for scratch files on rank 0's machine; it goes with the launcher, however that ends

    def start(self, rank: int, restarted: bool = False) -> Worker:
        """Neighbouring ranks hash strings differently, and so does a `restarted` one, as in a real job."""

    def machine(self, rank: int) -> int: ...

    def address(self) -> str:
        """Where the other ranks reach rank 0."""

    def rendezvous(self) -> Rendezvous: ...

    def disown(self) -> None:
        """In a forked process: go on using the launcher, but do not keep it alive after its owner has gone."""
