"""What a trainer is asked to do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..arguments import as_list, copy_options

PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Recipe:
    """What `make_trainer` trains a model with. It copies `options` and `groups`, and can serve any number of trainers.

    Attributes:
        loss: `loss(model, batch)` returns the mean over the batch's items, as a tensor with a gradient.
        count: `count(batch)` says how many items that is, such as tokens. With None, all micro-batches weigh the same.
        optimizer: A `torch.optim` class, or a function that builds an optimizer.
        options: The optimizer's keywords.
        groups: Dicts as for `torch.optim`, with a name or an iterable of names in `params`. None trains all parameters.
        scheduler: `scheduler(optimizer)` builds a scheduler, which advances once for each update. One whose `step`
            needs an argument, as that of `ReduceLROnPlateau` does, is yours to step.
        max_grad_norm: The limit of the mean gradient's norm, or None not to clip.
        micro_batches: How many micro-batches each rank brings to a step.
        device: Where the model and the batches are moved.
        precision: "float32", "bfloat16" or "float16". In 16 bits the weights stay in float32.
        unused: Whether a step may leave parameters unused.

    Raises:
        TypeError: If `groups` is not an iterable of dicts, or `params` holds something else than names.
        ValueError: If `precision`, `micro_batches` or `max_grad_norm` is out of range, or a group has no `params` or
            an iterator that is used up.

    Examples:
        >>> import torch, reference
        >>> recipe = reference.Recipe(
        ...     lambda model, batch: model(batch).square().mean(),
        ...     optimizer=torch.optim.AdamW,
        ...     options={"lr": 1e-3},
        ...     groups=[{"params": "weight"}, {"params": ["bias"], "weight_decay": 0.0}],
        ... )
        >>> recipe.groups[0]
        {'params': ['weight']}
    """

    loss: Callable[[Any, Any], Tensor]
    count: Callable[[Any], Any] | None = None
    optimizer: Callable[..., Optimizer] = torch.optim.SGD
    options: Mapping[str, Any] = field(default_factory=dict)
    groups: Sequence[Mapping[str, Any]] | None = None
    scheduler: Callable[[Optimizer], Any] | None = None
    max_grad_norm: float | None = None
    micro_batches: int = 1
    device: torch.device | str = "cpu"
    precision: str = "float32"
    unused: bool = False

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision is {self.precision!r}: give one of {PRECISIONS}, as a string")
        if not isinstance(self.micro_batches, int) or self.micro_batches < 1:
            raise ValueError(f"micro_batches is {self.micro_batches!r}: give a whole number of at least 1")
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm is {self.max_grad_norm!r}: give a positive number, or None not to clip")
        object.__setattr__(self, "options", copy_options(dict(self.options)))
        if self.groups is not None:
            object.__setattr__(self, "groups", [_copy_group(group) for group in as_list("groups", self.groups)])


def _copy_group(group: Any) -> dict[str, Any]:
    if not isinstance(group, Mapping):
        raise TypeError(f"groups holds a {type(group).__name__}: pass dicts such as {{'params': ['weight']}}")
    if "params" not in group:
        raise ValueError(f"a group has only the keys {list(group)}: list the names of its parameters under 'params'")
    return copy_options({**group, "params": _names(group["params"])})


def _names(params: Any) -> list[str]:
    if isinstance(params, str):
        return [params]
    names = list(params)
    if isinstance(params, Iterator) and not names:
        raise ValueError("a group's 'params' is an iterator with no names, maybe used up: pass a list, even if empty")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a group's 'params' holds a {type(name).__name__}: list names from named_parameters()")
    if isinstance(params, set | frozenset):
        names.sort()  # each process orders a set otherwise, and the order decides the last bits of the clipping norm
    return names
