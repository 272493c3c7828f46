"""What a trainer is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Recipe:
    """`loss(model, batch)` is the mean over the batch's items, and `count(batch)` says how many those are.

    Without `count`, all micro-batches weigh the same. `groups` are as for `torch.optim`, with names in `params`. In a
    `precision` of 16 bits the weights stay in float32. `unused` says whether a step may leave parameters unused.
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
