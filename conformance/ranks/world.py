"""A set of workers that is started once and reused, and the supervision of one function on them."""

import contextlib
import importlib
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.connection import wait
from typing import Any, TypeVar

from conformance import causes
from conformance.errors import CannotRun, Failure, RankFailed

from . import environment, sending
from .launcher import Launcher, Placement, Worker, WorkerExit
from .local import shared_launcher
from .stopwatch import SLICE_SECONDS, Stopwatch

Result = TypeVar("Result")

_SETUP_SECONDS = 120
_LEAVING_SECONDS = 2
_GRACE_SECONDS = 0.3  # for the peers of a rank that failed: they may be about to finish, or blocked for good
_TASKS_PER_WORKER = 2000  # then it is replaced, so that a leak in the implementation or in torch stays bounded


def _hardware(name: str, *args: Any) -> Any:
    """In a worker: call a function of `hardware.py`. It goes by name, so that the supervisor need not import torch."""
    return getattr(importlib.import_module("conformance.ranks.hardware"), name)(*args)


class World:
    """Runs a function on `size` workers, which are all replaced when one hangs or dies, or the size changes.

    They have a default process group, at size 1 only if `grouped`. `restarted` is as for `Launcher.start`.
    """

    def __init__(
        self, launcher: Launcher, placement: Placement | None = None, restarted: bool = False, grouped: bool = True
    ) -> None:
        self.launcher, self.placement = launcher, placement or Placement()
        self._restarted, self._grouped = restarted, grouped
        self._workers: dict[int, Worker] = {}
        self._joined = False  # whether the workers' process group is usable
        self._raised = False  # whether a task has failed since the accelerator was last seen to work
        self._tasks = 0
        self._prepared = b""  # the pickle of the `prepare` that these workers have run

    def run(
        self,
        function: Callable[[], Result],
        size: int = 1,
        timeout: float = 60,
        *,
        prepare: Callable[[], object] | None = None,
        idle_timeout: float | None = None,
    ) -> list[Result]:
        """Each rank's result, or `RankFailed`.

        `prepare` runs once in each worker, outside the timeout. With `idle_timeout`, it also counts as a hang if no
        rank uses processor time for that long.
        """
        if self._tasks >= _TASKS_PER_WORKER:
            self.close()
        self._tasks += 1
        try:
            self._assemble(size, prepare)
        except RankFailed as error:
            self._end()
            raise CannotRun(f"the ranks could not be set up: {error}") from None
        return self._supervise(dict.fromkeys(range(size), pickle.dumps(function)), timeout, idle_timeout)

    def survey(self, ranks: Iterable[int] = (0,)) -> list[dict[str, Any]]:
        """What the machine of each rank offers. It takes no device, so it works where there is none."""
        with contextlib.closing(self):
            self._start(ranks)
            task = pickle.dumps(partial(_hardware, "survey", self.placement.device))
            try:
                return self._supervise(dict.fromkeys(ranks, task), _SETUP_SECONDS)
            except RankFailed as error:
                raise CannotRun(f"the hardware could not be examined: {error}") from None

    @property
    def processes(self) -> int:
        return len(self._workers)

    def pause(self, paused: bool) -> None:
        for worker in self._workers.values():
            worker.pause(paused)

    def close(self) -> None:
        """Workers get a moment to leave by themselves, which lets a coverage tool in them save its data."""
        self.pause(False)
        for worker in self._workers.values():
            with contextlib.suppress(OSError):
                worker.connection.send_bytes(b"")
        with contextlib.suppress(OSError):
            for worker in self._workers.values():
                wait([worker.connection], _LEAVING_SECONDS)
        self._end()

    def _start(self, ranks: Iterable[int]) -> None:
        self.close()
        for rank in ranks:
            self._workers[rank] = self.launcher.start(rank, self._restarted)

    def _assemble(self, size: int, prepare: Callable[[], object] | None) -> None:
        """Start workers, prepare them and join them in a process group, as far as that is not done already."""
        ranks = range(size)
        if len(self._workers) != size or not self._can_go_on():
            self._start(ranks)
            address, machines = self.launcher.address(), [self.launcher.machine(rank) for rank in ranks]
            (port,) = self._set_up({0: partial(_hardware, "host_store", address)})
            place = partial(_hardware, "take_place", self.placement)
            self._set_up({rank: partial(place, environment.of_rank(rank, machines, (address, port))) for rank in ranks})
        if prepare is not None:
            task = pickle.dumps(prepare)
            if task != self._prepared:
                self._set_up(dict.fromkeys(ranks, prepare))
                self._prepared = task
        if not self._joined and (size > 1 or self._grouped):
            join = partial(_hardware, "join", self.placement, self.launcher.rendezvous())
            self._set_up({rank: partial(join, rank, size) for rank in ranks})
        self._joined = True

    def _can_go_on(self) -> bool:
        """Whether the present workers can take another task, after whatever the last one did."""
        if self.placement.device == "cpu":
            return self._joined or all(self._ask_all("can_rejoin"))
        if not self._joined:  # NCCL may block for ever in leaving a group
            return False
        if self._raised:
            self._raised = False
            try:
                self._ask_all("finish")
            except RankFailed:  # after a kernel has failed, CUDA fails every later call of the process
                return False
        return True

    def _ask_all(self, name: str) -> list[Any]:
        return self._set_up(dict.fromkeys(self._workers, partial(_hardware, name)))

    def _set_up(self, functions: dict[int, Callable[[], object]]) -> list[Any]:
        return self._supervise({rank: pickle.dumps(function) for rank, function in functions.items()}, _SETUP_SECONDS)

    def _supervise(self, tasks: dict[int, bytes], timeout: float, idle_timeout: float | None = None) -> list[Any]:
        """Send each rank its pickled task, and return the results, or raise what went wrong."""
        for rank, task in tasks.items():
            with contextlib.suppress(OSError):  # a dead worker is noticed when it does not answer
                self._workers[rank].connection.send_bytes(task)
        replies, waited = self._collect(list(tasks), timeout, idle_timeout)

        results = []
        silent = []
        dead = []
        errors: dict[int, Failure | Exception] = {}
        for rank in tasks:
            status, payload = replies.get(rank, ("silent", None))
            if status == "returned":
                results.append(payload)
            elif status == "silent":
                silent.append(rank)
            elif status == "died":
                dead.append(rank)
            else:  # "failed" comes with a `Failure`, and "raised" with one of torchcert's own exceptions
                errors[rank] = payload
        if len(results) == len(tasks):
            return results

        self._raised = True
        if dead:
            ended = self._end()[dead[0]]
            raise RankFailed(Failure("crash", f"the process {ended.status}", causes.CRASH, dead[0], _show(ended)))
        if errors:
            raise self._after_errors(errors, all_answered=not silent)
        for rank in silent:  # ending one rank wakes its peers, so all stacks are taken first
            self._workers[rank].record_stack()
        exits = self._end()
        raise RankFailed(_hang({rank: exits[rank] for rank in silent}, waited, len(tasks)))

    def _after_errors(self, errors: dict[int, Failure | Exception], all_answered: bool) -> Exception:
        """Give up the process group or the workers where that is needed, and return the earliest error."""
        for error in errors.values():
            if len(self._workers) > 1 and not getattr(error, "settled", False):
                self._joined = False  # collectives may be left half done
        if not all_answered:
            self._end()  # peers that finished could wait in the group's teardown for those that did not
        rank = min(errors, key=lambda rank: getattr(errors[rank], "moment", ()))
        earliest = errors[rank]
        if isinstance(earliest, Exception):
            return earliest
        earliest.rank = rank
        return RankFailed(earliest)

    def _collect(
        self, ranks: list[int], timeout: float, idle_timeout: float | None
    ) -> tuple[dict[int, tuple[str, Any]], float]:
        """The replies that came in time, and the seconds that it took."""
        stopwatch, deadline = Stopwatch(), timeout
        pending: dict[Any, int] = {self._workers[rank].connection: rank for rank in ranks}
        replies: dict[int, tuple[str, Any]] = {}
        idle = dict.fromkeys(ranks, 0.0)
        while pending:
            seconds_left = deadline - stopwatch.read()
            if seconds_left <= 0:
                break
            ready: list[Any] = wait(list(pending), min(seconds_left, SLICE_SECONDS))
            for connection in ready:
                rank = pending[connection]
                try:
                    status, payload = connection.recv()
                except (EOFError, OSError):
                    status, payload = "died", 0
                if status == "idle":
                    idle[rank] = min(payload, stopwatch.read())
                    continue
                replies[pending.pop(connection)] = (status, payload)
                if status != "returned":
                    deadline = min(deadline, stopwatch.read() + _GRACE_SECONDS)
            if idle_timeout and all(idle[rank] >= idle_timeout for rank in pending.values()):
                break
        return replies, stopwatch.read()

    def _end(self) -> dict[int, WorkerExit]:
        workers, self._workers = self._workers, {}
        self._joined = False
        self._raised = False
        self._prepared = b""
        self._tasks = 0
        exits = {}
        lost = None
        for rank, worker in workers.items():
            try:
                exits[rank] = worker.end()
            except CannotRun as error:  # the others must end all the same
                lost = error
        if lost:
            raise lost
        return exits


def _hang(exits: dict[int, WorkerExit], waited: float, size: int) -> Failure:
    """`exits` are those of the ranks that did not answer."""
    # A rank that stands outside torch is the likelier cause. The others only wait for it.
    suspect = min(exits, key=lambda rank: "/torch/" in exits[rank].stack.partition("\n")[0])
    who = ""
    if size > 1:
        who = f" from rank {', '.join(map(str, exits))} of {size}"
    stacks = []
    for rank in sorted(exits, key=lambda rank: rank != suspect):
        stacks.append(f"rank {rank}, innermost call first:\n{_show(exits[rank])}")
    return Failure("hang", f"no answer{who} after {waited:.0f} s", causes.HANG, suspect, "\n".join(stacks))


def _show(ended: WorkerExit) -> str:
    parts = []
    if ended.stack:
        parts.append(ended.stack)
    if ended.output:
        parts.append(f"its last output:\n{ended.output}")
    return "\n".join(parts)


def _call(receive: Callable[[], Callable[[], Result]]) -> Result:
    return receive()()


def run_on_ranks(
    function: Callable[[], Result],
    world_size: int = 2,
    device: str = "cpu",
    timeout: float = 300,
    restarted: bool = False,
) -> list[Result]:
    """Run a user's own function, which may be a closure, on fresh local ranks."""
    with contextlib.closing(World(shared_launcher(), Placement(device), restarted, grouped=False)) as world:
        return world.run(partial(_call, sending.received(function)), world_size, timeout)
