"""Trains a user's loop on workers, in any layout, and brings back its weights."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from conformance.errors import Failure, RankFailed, UsageError
from conformance.ranks.user_workers import Workers, describe
from conformance.training.baseline import Baseline, Course, Weights, first_difference

from .batches import Batch, draw
from .layout import Layout, Setup
from .rank import Rank
from .watch import Traits

Result = TypeVar("Result")


class BrokeDown(Exception):
    """A call raised, hung or crashed."""

    def __init__(self, layout: Layout, call: str, failure: Failure) -> None:
        super().__init__(f"with {layout}, {call}, rank {failure.rank}: {describe(failure)}")
        self.call, self.kind = call, failure.kind


@dataclass(frozen=True)
class Plan:
    """`load` is a folder and the step after which it was saved. `seed` None leaves the generators to run on."""

    layout: Layout
    plain: bool = False
    load: tuple[Path, int] | None = None
    saves: Mapping[int, Path] = field(default_factory=dict)
    seed: str | None = "step"
    noise: int | None = None
    restarted: bool = False


@dataclass
class Run:
    """`course` is rank 0's, from the first step that it took. `apart` says where another rank first differed."""

    start: Weights
    course: Course
    apart: str
    can_save: bool


class Runs(ExitStack):
    """Runs share the workers of their size, until `isolate`. One that loads always has fresh ones."""

    def __init__(
        self,
        build: Callable[[Setup], Any],
        plain: Callable[[Setup], Any] | None,
        steps: int,
        device: str,
        timeout: float,
        share_devices: bool = False,
    ) -> None:
        super().__init__()
        self._builds = {False: build, True: plain or build}
        self.has_plain, self.steps, self._device, self._timeout = plain is not None, steps, device, timeout
        self._share_devices = share_devices
        self.batches: dict[int, Batch] = {}
        self.traits = Traits()
        self._isolated = False
        self._kept: dict[int, Workers[Rank]] = {}
        self._unbroken: dict[Layout, Run | BrokeDown] = {}
        self.baseline = cache(self._baseline)

    def draw_batches(self, batch: Callable[[int], Any]) -> None:
        workers: Workers[Any] = self._shared(1)
        workers.create(lambda: batch)
        for step in range(1, self.steps + 1):
            try:
                (self.batches[step],) = workers.call(partial(draw, step=step))
            except RankFailed as error:
                raise UsageError(f"batch({step}) failed: {describe(error.failure)}") from None

    def isolate(self) -> None:
        """For a loop that keeps something in its process, where the next run would find it."""
        self._isolated = True

    def unbroken(self, layout: Layout) -> Run:
        if layout not in self._unbroken:
            try:
                self._unbroken[layout] = self.train(Plan(layout))
            except BrokeDown as error:
                self._unbroken[layout] = error
        if isinstance(run := self._unbroken[layout], BrokeDown):
            raise run
        return run

    def is_spent(self, layout: Layout) -> bool:
        """Whether it has broken down already, or is untried after a hang, which it might take as long to repeat."""
        if layout in self._unbroken:
            return isinstance(self._unbroken[layout], BrokeDown)
        return any(isinstance(run, BrokeDown) and run.kind == "hang" for run in self._unbroken.values())

    def _baseline(self, layout: Layout, plain: bool = False) -> Baseline:
        run = self.train(Plan(layout, plain)) if plain and self.has_plain else self.unbroken(layout)
        course = {0: run.course[1] | run.start} | run.course
        return Baseline(course, lambda number: self.train(Plan(layout, plain, noise=number)).course)

    def train(self, plan: Plan) -> Run:
        """Raises `BrokeDown`."""
        size = plan.layout.ranks
        if plan.load or self._isolated:
            with self._workers(size, plan.restarted) as workers:
                return self._train(workers, plan)
        used = size in self._kept
        try:
            return self._train(self._shared(size), plan)
        except BrokeDown as error:
            self._kept.pop(size).close()
            if not used or error.kind == "hang":
                raise
        run = self.train(plan)  # a library may refuse to be set up twice in one process
        self.isolate()
        return run

    def _shared(self, size: int) -> Workers[Rank]:
        if size not in self._kept:
            self._kept[size] = self.enter_context(self._workers(size, restarted=False))
        return self._kept[size]

    def _workers(self, size: int, restarted: bool) -> Workers[Rank]:
        return Workers(size, self._device, self._timeout, restarted, grouped=True, share_devices=self._share_devices)

    def _train(self, workers: Workers[Rank], plan: Plan) -> Run:
        def call(name: str, function: Callable[[Rank], Result]) -> list[Result]:
            try:
                return workers.call(function)
            except RankFailed as error:
                raise BrokeDown(plan.layout, name, error.failure) from None

        workers.create(partial(Rank, self._builds[plan.plain], plan.layout.micro_batches))
        noise = None if plan.noise is None else (plan.noise, self.traits.precision)
        can_save = call("build", partial(Rank.start, seed="rebuild" if plan.load else "build", noise=noise))[0]
        folder, done = plan.load or (None, 0)
        if folder is not None:
            call("load", partial(_method, name="load", folder=folder))
        run = Run(call("weights", Rank.first_weights)[0], {}, "", can_save)
        for step in range(done, self.steps + 1):
            if step > done:
                seed = None if plan.seed is None else (plan.seed, step)
                self._record(run, step, call(f"step {step}", partial(Rank.step, batch=self.batches[step], seed=seed)))
            if step in plan.saves:
                plan.saves[step].mkdir(exist_ok=True)
                call("save", partial(_method, name="save", folder=plan.saves[step]))
        return run

    def _record(self, run: Run, step: int, by_rank: list[tuple[Weights, Traits]]) -> None:
        run.course[step] = first = by_rank[0][0]
        for rank, (weights, traits) in enumerate(by_rank):
            self.traits |= traits
            if run.apart:
                continue
            # Plain DDP leaves running statistics apart until the next forward.
            shared = {name: value for name, value in weights.items() if name not in traits.running}
            if odd := weights.keys() ^ first.keys():
                run.apart = f"step {step}: only one of ranks 0 and {rank} lists {min(odd)}"
            elif difference := first_difference({step: shared}, run.course):
                run.apart = f"rank {rank} against rank 0, {difference}"


def _method(rank: Rank, name: str, folder: Path) -> None:
    getattr(rank.trainer, name)(folder)
