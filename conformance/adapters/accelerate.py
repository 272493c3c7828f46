"""Hugging Face's `Accelerator` over DDP, with its accumulation, clipping, scheduler and `save_state`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reference import Recipe

from ._loop import groups, stepped, weighted
from ._optional import installed_by

with installed_by("pip install '.[accelerate]'"):
    from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
    from accelerate.state import AcceleratorState

_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}


class Trainer:
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        AcceleratorState._reset_state()  # it allows one precision for each process, and a worker makes many trainers
        self.accelerator = Accelerator(
            cpu=torch.device(recipe.device).type == "cpu",
            mixed_precision=_PRECISIONS[recipe.precision],
            gradient_accumulation_steps=recipe.micro_batches,
            # The ranks share one batch. Without this, the scheduler advances once for each rank.
            dataloader_config=DataLoaderConfiguration(split_batches=True),
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=recipe.unused)],
        )
        if recipe.precision == "float16" and self.accelerator.scaler is None:
            raise NotImplementedError("on the CPU, accelerate takes mixed_precision='fp16' and computes in float32")
        optimizer = recipe.optimizer(groups(model, recipe), **recipe.options)
        scheduler = recipe.scheduler(optimizer) if recipe.scheduler else None
        self.model, self.recipe = model, recipe
        self.wrapped, self.optimizer, self.scheduler = self.accelerator.prepare(model, optimizer, scheduler)

    def step(self, batches: Sequence[Any]) -> None:
        for batch, factor in weighted(self.recipe, batches):
            with self.accelerator.accumulate(self.wrapped):
                self.accelerator.backward(self.recipe.loss(self.wrapped, batch) * factor)
                if self.accelerator.sync_gradients and self.recipe.max_grad_norm is not None:
                    self.accelerator.clip_grad_norm_(stepped(self.optimizer), self.recipe.max_grad_norm)
                self.optimizer.step()
                if self.scheduler:
                    self.scheduler.step()
                self.optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder))
        self.accelerator.wait_for_everyone()

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder))


make_trainer = Trainer
