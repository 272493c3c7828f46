"""Makes the optimizer's runs, saves and restarts with the driver of `check_training`. Importing this needs no torch."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from conformance.errors import RankFailed
from conformance.ranks.user_workers import Workers, describe
from conformance.training.driver import BrokeDown, Plan, TrainingRun
from conformance.training.layout import Layout
from conformance.training.loops.batches import PickledBatch
from conformance.training.loops.driver import LoopDriver, LoopSettings

from .task import LostState, OptimizerPlan, OptimizerTask


def start_workers(task: OptimizerTask, device: str, timeout: float, restarted: bool = False) -> Workers[Any]:
    """They have a process group only if the task has a world size."""
    size = task.settings.world_size
    return Workers(size or 1, device, timeout, restarted, grouped=size is not None)


class OptimizerDriver(LoopDriver):
    """Each run is the first in its processes, as in a real job, so that no global carries anything into it.

    The processes stay until the next run begins, to answer `ask`.
    """

    def __init__(self, task: OptimizerTask, device: str, timeout: float, folder: Path) -> None:
        self.layout = Layout(ranks=task.settings.world_size or 1)
        # `OptimizerRank` builds its own trainer and draws its own inputs.
        settings = LoopSettings(lambda setup: None, plain=None, device=device, share_devices=False, timeout=timeout)
        super().__init__(settings, [self.layout], task.steps, ["resume"], folder)
        self.batches = [PickledBatch(b"", rows=1, period=1)]
        self.lost_at_load: list[LostState] = []  # by rank, in the latest run
        self._task = task
        self._latest_workers: Workers[Any] | None = None

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method of each `OptimizerRank` of the latest run."""
        assert self._latest_workers is not None
        try:
            return self._latest_workers.call(methodcaller(method, *arguments))
        except RankFailed as error:
            raise BrokeDown(self.layout, method, error.failure.kind, describe(error.failure)) from None

    def close(self) -> None:
        self._close_latest()
        super().close()

    def _close_latest(self) -> None:
        if self._latest_workers is not None:
            self._latest_workers.close()
        self._latest_workers = None

    def _make(self, plan: Plan, folder: Path) -> TrainingRun:
        assert isinstance(plan, OptimizerPlan)
        self._close_latest()
        self.lost_at_load = []
        restarted = plan.start is not None or plan.other_hash_seed
        self._latest_workers = start_workers(self._task, self._settings.device, self._settings.timeout, restarted)
        return self._train(self._latest_workers, plan, folder)

    def _rank_factory(self, plan: Plan, folder: Path) -> Callable[[], Any]:
        assert isinstance(plan, OptimizerPlan)
        return partial(_rank, self._task, plan, folder)

    def _save_points(self, plan: Plan) -> list[int]:
        return [self._task.early_save, self._task.late_save]

    def _load(self, workers: Workers[Any], plan: Plan, folder: Path) -> None:
        super()._load(workers, plan, folder)
        self.lost_at_load = self.ask("lost_at_load")


def _rank(task: OptimizerTask, plan: OptimizerPlan, folder: Path) -> Any:
    from .rank import OptimizerRank  # torch is for the workers alone

    return OptimizerRank(task, plan, folder)
