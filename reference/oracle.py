"""What data-parallel training must give, computed in one process."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .containers import map_tensors

Batch = TypeVar("Batch")


def mean_gradients(
    model: nn.Module,
    batches: Sequence[Batch],
    loss: Callable[[nn.Module, Batch], Tensor],
    dtype: torch.dtype | None = torch.float64,
) -> dict[str, Tensor | None]:
    """The gradient that every rank must hold, by parameter name, after rank `r` has seen `batches[r]`.

    `loss(model, batch)` runs once a rank, each time on a fresh copy of the model, so batch statistics stay per rank and
    `model` is left as it was. Floating-point weights, buffers and inputs are cast to `dtype`, unless that is None.
    A rank that does not use a parameter counts as zero. A parameter that is frozen, or that no rank uses, gets None.
    """
    if not batches:
        raise ValueError("batches is empty: pass one batch for each rank")
    means: dict[str, Tensor | None] = {name: None for name, _ in model.named_parameters()}
    for batch in batches:
        replica = copy.deepcopy(model)
        for tensor in (*replica.parameters(), *replica.buffers()):
            tensor.grad = None
            tensor.data = _cast(tensor.data, dtype)
        with torch.enable_grad():
            loss(replica, _cast(batch, dtype)).backward()
        for name, parameter in replica.named_parameters():
            if parameter.grad is not None:
                # Dividing first keeps the mean finite where the sum is not.
                share, so_far = parameter.grad / len(batches), means[name]
                means[name] = share if so_far is None else so_far + share
    return means


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor, value)
