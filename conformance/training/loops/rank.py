"""A rank's side: one trainer, called through its four methods while the recorder watches."""

import contextlib
import time
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from conformance.errors import UsageError
from conformance.ranks import hardware
from conformance.record import live
from conformance.record.generators import seed_everything
from conformance.record.recorder import Recorder
from conformance.record.records import RankFacts

from .. import refusals
from ..driver import Plan
from ..layout import Setup
from ..trainers import listed_weights
from . import cutting
from .batches import PickledBatch

_PEER_SECONDS = 5  # how long a rank whose load has raised waits for the others to raise too


class LoopRank:
    def __init__(self, build: Callable[[Setup], Any], plan: Plan, folder: Path) -> None:
        self._build, self._plan, self._folder = build, plan, folder
        self._setup = Setup(
            dist.get_rank(), dist.get_world_size(), plan.layout.micro_batches, hardware.current_device()
        )
        self._listed: Mapping[str, Tensor] | None = None

    def build(self) -> RankFacts:
        live.forget_garbage()  # first, since what exists by then is never collected
        self._recorder = Recorder(self._plan.probes, self._folder, self._setup.rank)
        life = 0 if self._plan.start is None else 1 + self._plan.start.done_before
        seed_everything("start", 0 if self._plan.probes.controlled else self._setup.rank, life)
        self._recorder.install()
        started = time.monotonic()
        self._trainer = self._build(self._setup)
        self._seconds_to_build = time.monotonic() - started
        facts = self._recorder.facts
        facts.can_save = _require_methods(self._trainer)
        facts.data_share = _data_share(self._trainer, self._setup)
        if facts.data_share is not None and facts.data_share[1] < self._setup.world_size:
            self._recorder.watch_masks()
        self._recorder.measure_model()
        return facts

    def load(self, folder: Path) -> str:
        """Returns the words of a refusal, which is an exception on all ranks. Any other is raised."""
        started = time.monotonic()
        try:
            self._trainer.load(folder)
        except refusals.LOAD_ERRORS as raised:
            error = refusals.unwrapped(raised)
            if refusals.is_accident(error):
                raise error from None
            (self._folder / f"refused-{self._setup.rank}").touch()
            if not self._all_refuse(_PEER_SECONDS + self._seconds_to_build + 2 * (time.monotonic() - started)):
                raise error from None
            return f"{type(error).__name__}: {error}"
        return ""

    def _all_refuse(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while len(list(self._folder.glob("refused-*"))) < self._setup.world_size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def step(self, batch: PickledBatch) -> None:
        recorder, setup = self._recorder, self._setup
        if self._listed is None:
            self._listed = {}
            with contextlib.suppress(Exception):  # a lazy layer or a moving average may not exist yet
                self._listed = listed_weights(self._trainer)
                recorder.list_weights(self._listed)
        share, shares = recorder.facts.data_share or (setup.rank, setup.world_size)
        first, count = share * setup.micro_batches, shares * setup.micro_batches
        pieces = []
        for index in range(first, first + setup.micro_batches):
            pieces.append(cutting.piece(batch, index, count, setup.device, self._plan.shuffles_rows))
        recorder.begin_update(self._listed)
        self._listed = {}  # it may hold copies of all weights
        with recorder.watching_own_generators(), recorder.watching_precision():
            self._trainer.step(pieces)
        listed = listed_weights(self._trainer)
        recorder.end_update(listed)
        if recorder.noise is not None:
            self._listed = listed

    def save(self, folder: Path) -> None:
        self._trainer.save(folder)

    def finish(self) -> None:
        self._recorder.finish()
        del self._trainer, self._recorder, self._listed


def _require_methods(trainer: Any) -> bool:
    """Returns whether it can save and load."""
    has = {name: callable(getattr(trainer, name, None)) for name in ("step", "weights", "save", "load")}
    kind = type(trainer).__name__
    lacking = [name for name in ("step", "weights") if not has[name]]
    if lacking:
        raise UsageError(f"build returned a {kind}, which has no method {' or '.join(lacking)}: see check_training")
    if has["save"] != has["load"]:
        given, missing = ("save", "load") if has["save"] else ("load", "save")
        raise UsageError(f"the {kind} has {given} and no {missing}: give it both methods, or neither")
    return has["save"]


def _data_share(trainer: Any, setup: Setup) -> tuple[int, int] | None:
    if not any("data_share" in vars(kind) for kind in type(trainer).__mro__) and not hasattr(trainer, "data_share"):
        return None
    share = trainer.data_share
    if share is None:
        return None
    is_pair = isinstance(share, tuple | list) and len(share) == 2 and all(isinstance(one, Integral) for one in share)
    if not is_pair or not 0 <= share[0] < share[1] <= setup.world_size:
        raise UsageError(f"data_share is {share!r}: give (index, count), with 0 <= index < count <= the world size")
    return int(share[0]), int(share[1])
