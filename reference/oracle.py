"""What data-parallel training must give, computed in one process."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .arguments import as_list
from .containers import map_tensors

Batch = TypeVar("Batch")


def mean_gradients(
    model: nn.Module,
    batches: Iterable[Batch],
    loss: Callable[[nn.Module, Batch], Tensor],
    dtype: torch.dtype | None = torch.float64,
) -> dict[str, Tensor | None]:
    """Compute the gradients that every rank must hold after a data-parallel backward. It needs no process group.

    Each batch runs on a fresh copy of the model, so batch statistics stay per rank and `model` is left as it was.

    Args:
        model: The model, before it is wrapped or replicated.
        batches: One batch for each rank.
        loss: `loss(model, batch)` returns a scalar. It must use the model that it is given.
        dtype: What floating-point weights, buffers and inputs are cast to. None casts nothing.

    Returns:
        The mean gradient by parameter name. A rank that does not use a parameter counts as zero. A parameter that is
        frozen, or that no rank uses, gets None.

    Raises:
        TypeError: If `batches` is a dict or a string, or is not iterable.
        ValueError: If `batches` is empty.
        RuntimeError: If a loss has no gradient, or none of them reaches a parameter of the model.

    Examples:
        >>> import torch, reference
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batches = [torch.tensor([1.0, 2.0]), torch.tensor([3.0, 6.0])]
        >>> reference.mean_gradients(model, batches, lambda model, batch: model(batch).sum())["weight"].tolist()
        [[2.0, 4.0]]
    """
    batches = as_list("batches", batches)
    if not batches:
        raise ValueError("batches is empty: pass one batch for each rank")
    means: dict[str, Tensor] = {}
    for batch in batches:
        replica = _fresh_copy(model, dtype)
        with torch.enable_grad():
            loss(replica, _cast(batch, dtype)).backward()
        for name, parameter in replica.named_parameters():
            if parameter.grad is None:
                continue
            share = parameter.grad / len(batches)  # dividing first keeps the mean finite where the sum is not
            if name in means:
                share = means[name] + share
            means[name] = share
    if not means:
        raise RuntimeError("the loss reaches no trainable parameter: compute it from the model that it is given")
    return {name: means.get(name) for name, _ in model.named_parameters()}


def _fresh_copy(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    replica = copy.deepcopy(model)
    for tensor in (*replica.parameters(), *replica.buffers()):
        tensor.grad = None
        tensor.data = _cast(tensor.data, dtype)
    return replica


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        if dtype is not None and tensor.is_floating_point():
            return tensor.to(dtype)
        return tensor

    return map_tensors(cast, value)
