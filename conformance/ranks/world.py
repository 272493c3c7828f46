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
from .launcher import Launcher, Placement, Remains, Worker
from .local import shared_launcher
from .stopwatch import SLICE_SECONDS, Stopwatch

Result = TypeVar("Result")

_SETUP_SECONDS = 120
_LEAVING_SECONDS = 2
_GRACE_SECONDS = 0.3  # for the peers of a rank that failed: they may be about to finish, or blocked for good
_TASKS_PER_WORKER = 2000  # then it is replaced, so that a leak in the implementation or in torch stays bounded


def _hardware(name: str, *args: Any) -> Any:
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
        self._joined = False
        self._raised = False
        self._tasks = 0
        self._prepared = b""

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

        `prepare` runs once in each worker, off the clock. With `idle_timeout`, ranks that all rest for so long hang.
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
        ranks = range(size)
        if len(self._workers) != size or not self._can_go_on():
            self._start(ranks)
            address, machines = self.launcher.address(), [self.launcher.machine(rank) for rank in ranks]
            (port,) = self._set_up({0: partial(_hardware, "host_store", address)})
            place = partial(_hardware, "take_place", self.placement)
            self._set_up({rank: partial(place, environment.of_rank(rank, machines, (address, port))) for rank in ranks})
        if prepare is not None and (task := pickle.dumps(prepare)) != self._prepared:
            self._set_up(dict.fromkeys(ranks, prepare))
            self._prepared = task
        if not self._joined and (size > 1 or self._grouped):
            join = partial(_hardware, "join", self.placement, self.launcher.rendezvous())
            self._set_up({rank: partial(join, rank, size) for rank in ranks})
        self._joined = True

    def _can_go_on(self) -> bool:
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
        for rank, task in tasks.items():
            with contextlib.suppress(OSError):  # a dead worker is noticed when it does not answer
                self._workers[rank].connection.send_bytes(task)
        replies, waited = self._collect(list(tasks), timeout, idle_timeout)
        if len(replies) == len(tasks) and all(status == "returned" for status, _ in replies.values()):
            return [replies[rank][1] for rank in tasks]

        self._raised = True
        silent = [rank for rank in tasks if rank not in replies]
        dead = [rank for rank, (status, _) in sorted(replies.items()) if status == "died"]
        troubled = [(rank, what) for rank, (status, what) in sorted(replies.items()) if status in ("failed", "raised")]
        if len(self._workers) > 1 and not all(getattr(what, "settled", False) for _, what in troubled):
            self._joined = False  # collectives may be left half done
        if not dead and not troubled:
            for rank in silent:  # ending one rank wakes its peers, so all stacks are taken first
                self._workers[rank].record_stack()
            remains = self._end()
            raise RankFailed(_hang({rank: remains[rank] for rank in silent}, waited, len(tasks)))
        # Peers that finished may wait in the group's teardown for those that did not, so all of them go.
        remains = self._end() if silent or dead else {}
        if dead:
            left = remains[dead[0]]
            raise RankFailed(Failure("crash", f"the process {left.status}", causes.CRASH, dead[0], _show(left)))
        rank, trouble = min(troubled, key=lambda pair: getattr(pair[1], "moment", ()))
        if isinstance(trouble, Exception):
            raise trouble
        trouble.rank = rank
        raise RankFailed(trouble)

    def _collect(
        self, ranks: list[int], timeout: float, idle_timeout: float | None
    ) -> tuple[dict[int, tuple[str, Any]], float]:
        """The replies that came in time, and the seconds that it took."""
        stopwatch, deadline = Stopwatch(), timeout
        pending: dict[Any, int] = {self._workers[rank].connection: rank for rank in ranks}
        replies: dict[int, tuple[str, Any]] = {}
        idle = dict.fromkeys(ranks, 0.0)
        while pending and (left := deadline - stopwatch.read()) > 0:
            ready: list[Any] = wait(list(pending), min(left, SLICE_SECONDS))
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

    def _end(self) -> dict[int, Remains]:
        workers, self._workers = self._workers, {}
        self._joined, self._raised, self._prepared, self._tasks = False, False, b"", 0
        remains, lost = {}, None
        for rank, worker in workers.items():
            try:
                remains[rank] = worker.end()
            except CannotRun as error:  # the others must end all the same
                lost = error
        if lost:
            raise lost
        return remains


def _hang(remains: dict[int, Remains], waited: float, size: int) -> Failure:
    # A rank outside torch.distributed is the likelier cause. The others only wait for it.
    culprit = min(remains, key=lambda rank: "/torch/" in remains[rank].stack.partition("\n")[0])
    who = f" from rank {', '.join(map(str, remains))} of {size}" if size > 1 else ""
    order = sorted(remains, key=lambda rank: rank != culprit)
    details = "\n".join(f"rank {rank}, innermost call first:\n{_show(remains[rank])}" for rank in order)
    return Failure("hang", f"no answer{who} after {waited:.0f} s", causes.HANG, culprit, details)


def _show(remains: Remains) -> str:
    return "\n".join(filter(None, [remains.stack, remains.output and f"its last output:\n{remains.output}"]))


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
