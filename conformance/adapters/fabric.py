"""Lightning's `Fabric` with its DDP strategy, its mixed precision, its clipping and its `save`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reference import Recipe

from ._loop import groups, weighted
from ._optional import installed_by

with installed_by("pip install '.[fabric]'"):
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import MixedPrecision, Precision
    from lightning_fabric.strategies import DDPStrategy

_PRECISIONS: dict[str, Any] = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}


class Trainer:
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        device, mixed = torch.device(recipe.device), _PRECISIONS.get(recipe.precision)
        # As a plugin, because on the CPU `precision="16-mixed"` is replaced by bfloat16.
        precision = MixedPrecision(mixed, device.type) if mixed else Precision()
        # Each rank reads only its own entry. Given a number of devices, Fabric would want a card for each rank.
        devices = [device] * dist.get_world_size()
        strategy = DDPStrategy(parallel_devices=devices, find_unused_parameters=recipe.unused)
        self.fabric = Fabric(accelerator=device.type, strategy=strategy, plugins=precision)
        self.fabric.launch()
        optimizer = recipe.optimizer(groups(model, recipe), **recipe.options)
        self.scheduler = recipe.scheduler(optimizer) if recipe.scheduler else None
        self.model, self.recipe, self.scaler = model, recipe, getattr(precision, "scaler", None)
        self.wrapped, self.optimizer = self.fabric.setup(model, optimizer)
        parts = {"model": self.wrapped, "optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        self.state = {name: part for name, part in parts.items() if part is not None}

    def step(self, batches: Sequence[Any]) -> None:
        for number, (batch, factor) in enumerate(weighted(self.recipe, batches), 1):
            with self.fabric.no_backward_sync(self.wrapped, enabled=number < len(batches)):
                self.fabric.backward(self.recipe.loss(self.wrapped, batch) * (factor / len(batches)))
        if (limit := self.recipe.max_grad_norm) is not None:  # under a loss scale, an overflow is no error
            self.fabric.clip_gradients(self.wrapped, self.optimizer, max_norm=limit, error_if_nonfinite=not self.scaler)
        scale = self._scale()
        self.optimizer.step()
        if self.scheduler and self._scale() >= scale:  # the scale falls when an update is skipped
            self.scheduler.step()
        self.optimizer.zero_grad()

    def _scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def save(self, folder: Path) -> None:
        self.fabric.save(folder / "checkpoint.ckpt", self.state)

    def load(self, folder: Path) -> None:
        self.fabric.load(folder / "checkpoint.ckpt", self.state)


make_trainer = Trainer
