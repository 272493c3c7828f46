"""How far a wrapper may be from DDP, derived from the round-off that DDP itself shows."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .expect import widen

_MULTIPLE = 4  # of DDP's distance from the float64 oracle
_ULPS = 2  # for each addition in a reduction
_FLOOR_ULPS = 8


def reduction(mass: Tensor, dtype: torch.dtype, ranks: int) -> Tensor:
    """Bounds the mean of the ranks' gradients, taken in any order. `mass` is the mean of their absolute values."""
    precision = torch.finfo(dtype)
    return _ULPS * (ranks + 1) * precision.eps * mass.clamp(min=precision.smallest_normal)


def round_off(gradient: Tensor, exact: Tensor | None) -> float:
    """Room for a wrapper that also orders a rank's own arithmetic differently."""
    return 0.0 if exact is None else _MULTIPLE * _largest(widen(gradient) - widen(exact))


def floor(buffer: Tensor) -> float:
    """Running statistics come from arithmetic too. Infinite entries, as in a mask, must not widen this."""
    if not buffer.is_floating_point():
        return 0.0
    return _FLOOR_ULPS * torch.finfo(buffer.dtype).eps * _largest(widen(buffer).nan_to_num(0.0, 0.0, 0.0))


def disagreement(gradients: Mapping[str, Tensor], exact: Mapping[str, Tensor | None]) -> str:
    """A distance of half the digits is no round-off, and must not widen a tolerance."""
    # The largest of all gradients sets the scale: one that is zero in theory, as a bias before a norm, is all noise.
    scale = max(_largest(widen(gradient)) for gradient in gradients.values())
    for name, gradient in gradients.items():
        error = round_off(gradient, exact[name]) / _MULTIPLE
        if not error <= torch.finfo(gradient.dtype).eps ** 0.5 * scale:
            return f"differs from DDP by {error:.3g} in the gradient of {name}"
    return ""


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
