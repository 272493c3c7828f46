"""A complete adapter for the part `trainer`. PyTorch's DDP stands for your library."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


class Trainer:
    def __init__(self, model: torch.nn.Module, recipe: Any) -> None:
        if recipe.precision != "float32" or recipe.count is not None:
            raise NotImplementedError("only float32, and micro-batches of equal weight")
        self.model, self.recipe = model.to(recipe.device), recipe
        self.wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=recipe.unused)
        groups = recipe.groups or [{"params": list(dict(model.named_parameters()))}]
        groups = [{**group, "params": [model.get_parameter(name) for name in group["params"]]} for group in groups]
        self.optimizer = recipe.optimizer(groups, **recipe.options)
        self.parts = {"model": model, "optimizer": self.optimizer}
        if recipe.scheduler:
            self.parts["scheduler"] = recipe.scheduler(self.optimizer)

    def step(self, batches: Sequence[dict[str, torch.Tensor]]) -> None:
        self.model.zero_grad()
        for number, batch in enumerate(batches, 1):
            batch = {key: value.to(self.recipe.device) for key, value in batch.items()}
            with self.wrapped.no_sync() if number < len(batches) else nullcontext():
                (self.recipe.loss(self.wrapped, batch) / len(batches)).backward()
        if self.recipe.max_grad_norm is not None:
            params = [param for group in self.optimizer.param_groups for param in group["params"]]
            torch.nn.utils.clip_grad_norm_(params, self.recipe.max_grad_norm)
        self.optimizer.step()
        if "scheduler" in self.parts:
            self.parts["scheduler"].step()

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self.model.named_parameters())

    def save(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in self.parts.items()}, folder / "state.pt")

    def load(self, folder: Path) -> None:
        saved = torch.load(folder / "state.pt", map_location="cpu")
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])


make_trainer = Trainer
