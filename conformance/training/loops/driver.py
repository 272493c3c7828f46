"""Trains a user's trainer object on workers, in any layout. Importing this needs no torch."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from conformance.errors import RankFailed, UsageError
from conformance.ranks.user_workers import Workers, describe
from conformance.record.records import RankFacts, RunRecord

from .. import room
from ..driver import BrokeDown, Checkpoint, Driver, Plan, TrainingRun
from ..layout import Layout, Setup
from .batches import PickledBatch

# Idle workers keep the memory of their last run. With a larger model, they end before others start.
_SMALL_MODEL_BYTES = 4_000_000


@dataclass(frozen=True)
class LoopSettings:
    build: Callable[[Setup], Any]
    plain: Callable[[Setup], Any] | None
    device: str
    share_devices: bool
    timeout: float


class LoopDriver(Driver):
    """Runs share the workers of their world size. Those that load have other workers, with another hash seed."""

    def __init__(
        self, settings: LoopSettings, layouts: list[Layout], updates: int, wanted: Collection[str], folder: Path
    ) -> None:
        super().__init__(layouts, updates, wanted, folder)
        self._settings, self.has_plain = settings, settings.plain is not None
        self.batches: list[PickledBatch] = []
        self._kept: dict[tuple[int, bool], Workers[Any]] = {}
        self._is_isolated = self._is_large = False
        self._has_room = False

    def close(self) -> None:
        super().close()
        self._close_idle_workers()

    def _close_idle_workers(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def draw_batches(self, batch: Callable[[int], Any], steps: int) -> None:
        workers = self._kept[1, False] = self._workers(1, restarted=False)
        workers.create(lambda: batch)
        for step in range(1, steps + 1):
            try:
                self.batches += workers.call(partial(_draw, step=step))
            except RankFailed as error:
                raise UsageError(f"batch({step}) failed: {describe(error.failure)}") from None

    def shares(self, layout: Layout) -> int:
        """Among how many groups of ranks the trainer wants the rows to be shared."""
        try:
            with self._workers(layout.ranks, restarted=False) as workers:
                share = self._build(workers, Plan(layout), self.new_folder())[0].data_share
        except BrokeDown:
            return layout.ranks
        return layout.ranks if share is None else share[1]

    def can_save(self) -> bool:
        for plan, run in self.runs.items():
            if isinstance(run, TrainingRun) and not plan.plain:
                return run.record.facts[0].can_save
        try:
            return self.natural(self.checkpoint_layouts()[0]).record.facts[0].can_save
        except BrokeDown:
            return True  # the properties will meet that too, and report it

    def gives_different_rows(self, layouts: list[Layout]) -> bool:
        counts = [layout.pieces for layout in layouts if layout.pieces > 1]
        if not counts or all(batch.period == batch.rows > 1 for batch in self.batches):
            return True
        return any(batch.tells_pieces_apart(count) for batch in self.batches for count in counts)

    def isolate(self) -> bool:
        was_isolated, self._is_isolated = self._is_isolated, True
        self.runs = {plan: run for plan, run in self.runs.items() if was_isolated or isinstance(run, BrokeDown)}
        return not was_isolated

    def saving(self, unbroken: TrainingRun) -> TrainingRun:
        updates = self._save_points(unbroken.plan)[-1] if unbroken.plan.probes.controlled else None
        return self.run(replace(unbroken.plan, saves=True, updates=updates))

    def _save_points(self, plan: Plan) -> list[int]:
        """After which of its own updates a run saves: early and late, with two updates left if there is room."""
        if plan.start is not None:
            return [1]
        late = max(1, self.updates - 2)
        return [late] if plan.probes.controlled else sorted({1, late})

    def _make(self, plan: Plan, folder: Path) -> TrainingRun:
        # The workers are kept for the next run. A restart gets others than those that saved, so a second one gets new.
        is_first_restart = plan.start is not None and plan.start.done_before == 0
        is_second_restart = plan.start is not None and not is_first_restart
        key = (plan.layout.ranks, is_first_restart)
        if plan.is_fresh or self._is_isolated or is_second_restart:
            with self._workers(*key) as workers:
                return self._train(workers, plan, folder)
        is_reused = key in self._kept
        workers = self._kept.pop(key) if is_reused else self._workers(*key)
        try:
            run = self._train(workers, plan, folder)
        except BaseException as error:
            workers.close()
            if is_reused and isinstance(error, BrokeDown) and error.kind == "error" and not error.is_refusal:
                return self._in_new_processes(plan, error)
            raise
        self._kept[key], run.reused_processes = workers, is_reused
        return run

    def _in_new_processes(self, plan: Plan, error: BrokeDown) -> TrainingRun:
        """A library may refuse to be set up twice in one process. An error that this does not explain stands."""
        with self._workers(plan.layout.ranks, restarted=plan.start is not None) as workers:
            run = self._train(workers, plan, self.new_folder())
            if error.is_at_start:
                self._is_isolated = True
                return run
            try:
                self._train(workers, plan, self.new_folder())
            except BrokeDown:
                self._is_isolated = True
                return run
        error.is_erratic = True
        raise error

    def _workers(self, size: int, restarted: bool) -> Workers[Any]:
        if self._is_large:
            self._close_idle_workers()
        settings = self._settings
        return Workers(size, settings.device, settings.timeout, restarted, True, settings.share_devices)

    def _rank_factory(self, plan: Plan, folder: Path) -> Callable[[], Any]:
        """Makes, in each worker, the object that has the methods of `LoopRank`."""
        build = self._settings.build
        if plan.plain and self._settings.plain is not None:
            build = self._settings.plain
        return partial(_rank, build, plan, folder)

    def _build(self, workers: Workers[Any], plan: Plan, folder: Path) -> list[RankFacts]:
        workers.create(self._rank_factory(plan, folder))
        by_rank: list[RankFacts] = _call(workers, plan, "build", methodcaller("build"))
        shares = sorted({facts.data_share for facts in by_rank}, key=str)
        if shares != [None] and (None in shares or len({share[1] for share in shares if share} | {len(shares)}) > 1):
            raise UsageError(f"with {plan.layout}, the ranks' values of data_share are {shares}: cover each share")
        if not self._has_room:
            most_ranks = max(layout.ranks for layout in self.layouts)
            saves = by_rank[0].can_save and not {"resume", "reshard"}.isdisjoint(self.wanted)
            room.require_room(by_rank[0].model_bytes, most_ranks, self.folder, saves)
            self._has_room = True
        self._is_large = self._is_large or by_rank[0].model_bytes > _SMALL_MODEL_BYTES
        return by_rank

    def _load(self, workers: Workers[Any], plan: Plan, folder: Path) -> None:
        refusals = _call(workers, plan, "load", methodcaller("load", folder))
        if any(refusals):
            raise BrokeDown(plan.layout, "load", "error", refusals[0], is_refusal=True)

    def _train(self, workers: Workers[Any], plan: Plan, folder: Path) -> TrainingRun:
        self._build(workers, plan, folder)
        done, own_folder = 0, None
        if plan.start is not None:
            done, own_folder = plan.start.done_before + plan.start.done, plan.start.folder
            if plan.saves:  # into the folder that it has loaded from, as a real job would
                own_folder = shutil.copytree(own_folder, self.new_folder(), symlinks=True, dirs_exist_ok=True)
            self._load(workers, plan, own_folder)
        checkpoints = []
        for number in range(1, (plan.updates or self.updates - done) + 1):
            batch = self.batches[(done + number - 1) % len(self.batches)]
            _call(workers, plan, f"step {done + number}", methodcaller("step", batch))
            if plan.saves and number in self._save_points(plan):
                checkpoints.append(Checkpoint(number, own_folder or self.new_folder(), done))
                _call(workers, plan, "save", methodcaller("save", checkpoints[-1].folder))
        _call(workers, plan, "after the last step", methodcaller("finish"))
        if self._is_isolated:
            workers.close()
        return TrainingRun(plan, RunRecord(folder, plan.layout.ranks), checkpoints)


def _call(workers: Workers[Any], plan: Plan, when: str, method: Callable[[Any], Any]) -> list[Any]:
    try:
        return workers.call(method)
    except RankFailed as error:
        failure = error.failure
        breakdown = BrokeDown(plan.layout, f"{when}, rank {failure.rank}", failure.kind, describe(failure))
        breakdown.is_at_start = when == "build"
        raise breakdown from None


def _rank(build: Callable[[Setup], Any], plan: Plan, folder: Path) -> Any:
    from .rank import LoopRank  # torch is for the workers alone

    return LoopRank(build, plan, folder)


def _draw(batch: Callable[[int], Any], step: int) -> PickledBatch:
    from .cutting import draw

    return draw(batch, step)
