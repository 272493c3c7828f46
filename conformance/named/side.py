"""One optimizer with parameters of its own: the implementation's, or the plain one that judges it."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import lr_scheduler

from ..compare import expect
from ..errors import Inapplicable
from ..subject import Subject, in_one_buffer
from .cases import Param, Program
from .optimizers import WRAPPED

Checkpoint = dict[str, Any]
Spread = Callable[[list[nn.Parameter]], list[nn.Parameter]]

_SCHEDULERS: dict[str, Callable[[Any], Any]] = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=7),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=2000, cycle_momentum=False),
    "one-cycle-momentum": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=2000),
    "cyclic-momentum": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.3, step_size_up=3),
    "swa": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, swa_lr=0.05),
}


class Side:
    def __init__(self, subject: Subject, case: Program, spread: Spread = list) -> None:
        if not case.params:
            raise Inapplicable("the case has no parameters")
        self.subject, self.case, self.wrapped = subject, case, WRAPPED[case.optimizer]
        values = [self._values(param) for param in case.params]
        values = in_one_buffer(values) if case.flat else values
        created = [nn.Parameter(value, not param.frozen) for value, param in zip(values, case.params, strict=True)]
        self.params = dict(zip((param.name for param in case.params), spread(created), strict=True))
        self.aliases = {param.alias: param.name for param in case.params if param.alias is not None}
        self.optimizer: Any = None
        self.scheduler: Any = None

    def _values(self, param: Param) -> Tensor:
        values = self.subject.random(param.shape, getattr(torch, param.dtype), self.case.seed, param.name)
        return values.mT.contiguous().mT if param.transposed and values.dim() > 1 else values

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return [*self.params.items(), *((alias, self.params[name]) for alias, name in self.aliases.items())]

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Fresh objects for a constructor. `tensor_lr` stands for an `lr` that is a tensor."""
        options = expect.snapshot(given)
        if "tensor_lr" in options:
            options["lr"] = torch.tensor(options.pop("tensor_lr"))
        return options

    def group(self, names: Iterable[str], options: dict[str, Any]) -> dict[str, Any]:
        return {"params": [self.params[name] for name in names], **self.options(options)}

    def set_gradients(self, skipped: Iterable[str], *seed: object, scale: float = 1.0) -> None:
        for name, param in self.params.items():
            param.grad = None
            if param.requires_grad and name not in skipped:
                values = self.subject.random(param.shape, param.dtype, self.case.seed, name, *seed) * scale
                # By rows, as an embedding's. Adding single elements to a slice, torch writes beyond it.
                param.grad = like(param, values).to_sparse(1) if self.wrapped.sparse else like(param, values)

    def schedule(self, kind: str) -> None:
        self.scheduler = _SCHEDULERS[kind](self.optimizer)

    def step(self) -> None:
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    @torch.no_grad()
    def copy_weights(self, other: "Side") -> None:
        for name, param in self.params.items():
            param.copy_(other.params[name])

    def state(self) -> dict[str, Any]:
        """`optimizer.state`, by name."""
        state = self.optimizer.state
        return {name: dict(state[param]) for name, param in self.params.items() if state.get(param)}

    def groups(self) -> list[dict[str, Any]]:
        """`optimizer.param_groups`, with sorted names."""
        names = {param: name for name, param in self.params.items()}
        return [
            {**group, "params": sorted({names.get(param, "<a foreign tensor>") for param in group["params"]})}
            for group in self.optimizer.param_groups
        ]


def like(model: Tensor, values: Tensor) -> Tensor:
    """Whole `values`, laid out as `model` is. Not collective."""
    if isinstance(model, DTensor):
        return distribute_tensor(values, model.device_mesh, model.placements, src_data_rank=None)
    return torch.empty_like(model, requires_grad=False).copy_(values)


def through_a_file(checkpoint: Checkpoint, map_location: str | None = None) -> Checkpoint:
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location=map_location)
