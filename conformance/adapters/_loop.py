"""What training libraries leave to the user's loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reference import Recipe
from reference.containers import map_tensors


def groups(model: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    """The recipe's groups as `torch.optim` takes them."""
    if recipe.groups is None:
        return [{"params": list(model.parameters())}]
    return [{**group, "params": [model.get_parameter(name) for name in group["params"]]} for group in recipe.groups]


def stepped(optimizer: Any) -> list[Tensor]:
    """The parameters that clipping covers."""
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


def weighted(recipe: Recipe, batches: Sequence[Any]) -> list[tuple[Any, float]]:
    """Each micro-batch on the device, with a factor for its loss. Over all ranks the factors average 1. Collective."""
    pieces = [(batch, 1.0) for batch in batches] if recipe.count is None else _by_items(recipe.count, batches)
    return [(map_tensors(lambda tensor: tensor.to(recipe.device), batch), factor) for batch, factor in pieces]


def _by_items(count: Any, batches: Sequence[Any]) -> list[tuple[Any, float]]:
    own = [float(count(batch)) for batch in batches]
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    mean = sum(map(sum, by_rank)) / (len(by_rank) * len(own))
    # An empty piece may give NaN, and leaving it out would leave out collectives. So another piece of this step runs in
    # its place with a factor of 0, which uses no parameter that the step would not use anyway.
    stand_in = [batches[own.index(max(own))]]
    if not all(map(all, by_rank)):
        dist.broadcast_object_list(stand_in, by_rank.index(max(by_rank, key=sum)))
    return [(batch if items else stand_in[0], items / mean) for batch, items in zip(batches, own, strict=True)]


class TorchLoop(ABC):
    """The step of PyTorch's tutorials, for a wrapper that averages gradients over the ranks."""

    def __init__(self, model: nn.Module, wrapped: Any, optimizer: Any, recipe: Recipe) -> None:
        self.model, self.wrapped, self.optimizer, self.recipe = model, wrapped, optimizer, recipe
        self.scheduler = recipe.scheduler(optimizer) if recipe.scheduler else None
        self.scaler = torch.amp.GradScaler(torch.device(recipe.device).type, enabled=recipe.precision == "float16")

    @abstractmethod
    def reducing(self, wanted: bool) -> AbstractContextManager[Any]:
        """Spans a forward and its backward."""

    def loss(self, batch: Any) -> Tensor:
        return self.recipe.loss(self.wrapped, batch)

    def backward(self, batches: Sequence[Any]) -> None:
        """Leaves the mean gradient, times the loss scale, in `.grad`."""
        for number, (batch, factor) in enumerate(weighted(self.recipe, batches), 1):
            with self.reducing(number == len(batches)):
                self.scaler.scale(self.loss(batch) * (factor / len(batches))).backward()

    def step(self, batches: Sequence[Any]) -> None:
        self.backward(batches)
        if self.recipe.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(stepped(self.optimizer), self.recipe.max_grad_norm)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scheduler and self.scaler.get_scale() >= scale:  # the scale falls when an update is skipped
            self.scheduler.step()
        self.model.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def extras(self) -> dict[str, Any]:
        """What a checkpoint needs beside the model and the optimizer."""
        parts = {"scheduler": self.scheduler, "scaler": self.scaler if self.scaler.is_enabled() else None}
        return {name: part for name, part in parts.items() if part is not None}
