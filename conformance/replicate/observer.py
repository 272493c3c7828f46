"""The one place where checks read a replicated model's weights and gradients."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Observation = dict[str, tuple[Tensor, Tensor | None]]


def observe(impl: Any, replicated: Any, model: nn.Module) -> Observation:
    """Copies of each parameter's whole weight and gradient, by the model's own names.

    Every rank calls this at the same point, so an implementation's own `observe(replicated, model)` may communicate.
    """
    if hasattr(impl, "observe"):
        found = impl.observe(replicated, model)
    else:
        found = {name: (param, param.grad) for name, param in model.named_parameters()}
    return {name: (_whole(weight), None if grad is None else _whole(grad)) for name, (weight, grad) in found.items()}


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
