"""A rank's side of the check: one trainer, driven through its four methods."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from conformance.errors import UsageError
from conformance.ranks import hardware
from conformance.training.baseline import Weights
from conformance.training.noise import Noise
from conformance.record.generators import seed_everything
from conformance.training.trainers import weights_of

from .batches import Batch
from .layout import Setup
from .watch import Traits, Watch


class Rank:
    def __init__(self, build: Callable[[Setup], Any], micro_batches: int) -> None:
        self._build, self._watch = build, Watch()
        self.setup = Setup(dist.get_rank(), dist.get_world_size(), micro_batches, hardware.current_device())

    def start(self, seed: str, noise: tuple[int, torch.dtype] | None) -> bool:
        """Returns whether the trainer can save and load."""
        seed_everything(seed)
        self.trainer, self._noise = self._build(self.setup), noise and Noise(*noise)
        has = {name: callable(getattr(self.trainer, name, None)) for name in ("step", "weights", "save", "load")}
        kind = type(self.trainer).__name__
        if lacking := [name for name in ("step", "weights") if not has[name]]:
            raise UsageError(f"build returned a {kind}, which has no method {' or '.join(lacking)}: see check_training")
        if has["save"] != has["load"]:
            given, missing = ("save", "load") if has["save"] else ("load", "save")
            raise UsageError(f"the {kind} has {given} and no {missing}: give it both methods, or neither")
        return has["save"]

    def first_weights(self) -> Weights:
        """Only to show how far a step moves. A lazy layer or a moving average may not exist yet."""
        with suppress(Exception):
            return weights_of(self.trainer)
        return {}

    def step(self, batch: Batch, seed: tuple[object, ...] | None) -> tuple[Weights, Traits]:
        rank, size, count, device = vars(self.setup).values()
        pieces = [batch.piece(rank * count + index, size * count, device) for index in range(count)]
        if seed is not None:
            seed_everything(*seed)
        with self._watch.step(), self._noise.step() if self._noise else nullcontext():
            self.trainer.step(pieces)
        weights = weights_of(self.trainer)
        return weights, self._watch.traits(weights)
