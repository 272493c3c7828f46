"""A data-parallel step that gives the update of one process on the whole batch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..containers import map_tensors
from ..data_parallel import replicate
from ..named import NamedOptimizer
from . import checkpoint
from .recipe import Recipe


def make_trainer(model: nn.Module, recipe: Recipe) -> "Trainer":
    """Collective, like every method of the trainer. It needs a default process group."""
    return Trainer(model, recipe)


class _Objective(nn.Module):
    """The weighted loss of a micro-batch. Replicating this, and not the model, lets a rank with no items take part."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe
        self.anchor = nn.Parameter(torch.zeros((), device=recipe.device))  # DDP reduces only once a gradient arrives

    def forward(self, batch: Any, weight: float) -> Tensor:
        if not weight:  # the loss of no items may be NaN, which no weight of 0 would undo
            return self.anchor * 0
        dtype = getattr(torch, self.recipe.precision)
        with torch.autocast(self.anchor.device.type, dtype, enabled=dtype != torch.float32):
            return self.recipe.loss(self.model, batch).float() * weight + self.anchor * 0


class Trainer:
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model, self.recipe, self.device = model.to(recipe.device), recipe, torch.device(recipe.device)
        for tensor in (*model.parameters(), *model.buffers()):  # now, so that an early save has rank 0's too
            tensor.detach().copy_(_of_rank_0(tensor))
        # Looking for unused parameters also keeps DDP from rearranging its buckets after the first step. That would
        # change the order of its sums, and a resumed run would differ in the last bit.
        self.objective: Any = replicate(_Objective(model, recipe), find_unused_parameters=True)
        named = dict(model.named_parameters(remove_duplicate=False))
        groups = None if recipe.groups is None else [_group(group, named) for group in recipe.groups]
        self.optimizer = NamedOptimizer(named, recipe.optimizer, groups, **recipe.options)
        self.scheduler = recipe.scheduler(self.optimizer) if recipe.scheduler else None
        self.scaler = torch.amp.GradScaler(self.device.type, 2.0**15, enabled=recipe.precision == "float16")

    def step(self, batches: Sequence[Any]) -> None:
        """One update, from this rank's micro-batches."""
        if len(batches) != self.recipe.micro_batches:
            raise ValueError(f"got {len(batches)} micro-batches, and the recipe says {self.recipe.micro_batches}")
        batches = [map_tensors(lambda tensor: tensor.to(self.device), batch) for batch in batches]
        self.objective.zero_grad()
        for number, (batch, weight) in enumerate(zip(batches, self._shares(batches), strict=True), 1):
            self.objective.set_requires_gradient_sync(number == len(batches))
            self.scaler.scale(self.objective(batch, weight)).backward()
        if self._update() and self.scheduler is not None:
            self.scheduler.step()

    def _shares(self, batches: Sequence[Any]) -> list[float]:
        """Each micro-batch's share of the step's items, times the number of ranks, by which DDP will divide."""
        if self.recipe.count is None:
            return [1 / len(batches)] * len(batches)
        counts = [float(self.recipe.count(batch)) for batch in batches]
        total = torch.tensor(sum(counts), dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        if not (items := total.item()):
            raise ValueError("no rank has an item in this step, so it has no mean: leave the step out")
        return [count * dist.get_world_size() / items for count in counts]

    def _update(self) -> bool:
        """False if it was skipped. All ranks hold the same mean gradients by now, so all decide alike."""
        trained = [p for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not trained:
            return True
        self.scaler.unscale_(self.optimizer)  # first: the limit is for the true gradient
        if self.recipe.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(trained, self.recipe.max_grad_norm)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.scaler.get_scale() >= scale

    def weights(self) -> dict[str, Tensor]:
        """The live parameters, a tied one under its first name."""
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}

    def save(self, folder: Path) -> None:
        """Replaces an earlier save in one move, so an interruption leaves that one whole."""
        checkpoint.save(Path(folder), self._parts(), self.device)

    def load(self, folder: Path) -> None:
        """Also from another world size, or another order of parameters. If it raises, it does on all ranks."""
        checkpoint.load(Path(folder), self._parts(), self.device)

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer}
        parts |= {"scheduler": self.scheduler} if self.scheduler is not None else {}
        return parts | ({"scaler": self.scaler} if self.scaler.is_enabled() else {})


def _of_rank_0(tensor: Tensor) -> Tensor:
    value = tensor.detach().contiguous()
    dist.broadcast(value, 0)
    return value


def _group(group: Mapping[str, Any], named: Mapping[str, Tensor]) -> dict[str, Any]:
    if unknown := [name for name in group["params"] if name not in named]:
        raise ValueError(f"a group lists {unknown[0]!r}, and the model has no such parameter: use named_parameters()")
    return {**group, "params": [named[name] for name in group["params"]]}
