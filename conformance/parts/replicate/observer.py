"""The one place where checks read a replicated model's weights and gradients."""

from typing import Any

from torch import Tensor, nn

from conformance.compare.gathering import whole

Observation = dict[str, tuple[Tensor, Tensor | None]]


def observe(impl: Any, replicated: Any, model: nn.Module) -> Observation:
    """Copies of each parameter's whole weight and gradient, by the model's own names.

    Every rank calls this at the same point, so an implementation's own `observe(replicated, model)` may communicate.
    """
    if hasattr(impl, "observe"):
        found = impl.observe(replicated, model)
    else:
        found = {name: (param, param.grad) for name, param in model.named_parameters()}
    return {name: (_copy(weight), None if grad is None else _copy(grad)) for name, (weight, grad) in found.items()}


def _copy(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).clone()
