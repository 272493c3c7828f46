"""Every tolerance of the suite. Each is derived from the round-off that the trusted side shows or can suffer."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .closeness import widen

_ULPS = 2  # for each addition in a reduction
_MULTIPLE = 4  # of the distance between the judge and a computation in float64
_MOST_ULPS = 16  # a larger distance is a disagreement, which must not widen a tolerance
_MOST_ULPS_TRAINED = 1000  # the same after several updates, each of which builds on the round-off of the last
_FLOOR_ULPS = 8  # an update, or a running statistic, is a dozen operations, each rounded by up to half of one
_DRIFT_MULTIPLE = 6  # of the drift of an update rule's noisy copies


# Against plain DDP


def reduction(mass: Tensor, dtype: torch.dtype, additions: float) -> Tensor:
    """Bounds a sum of gradients, taken in any order. `mass` is the sum of their absolute values."""
    precision = torch.finfo(dtype)
    return _ULPS * additions * precision.eps * mass.clamp(precision.smallest_normal, precision.max)


def round_off(found: Tensor | None, exact: Tensor | None, most_ulps: float = _MOST_ULPS) -> float:
    """Room beside the judge's `found` for another order of one rank's arithmetic, given how far it is from `exact`."""
    if found is None or exact is None:
        return 0.0
    wide = _finite(widen(found))
    error = _largest(_finite(wide - widen(exact)))
    return min(_MULTIPLE * error, most_ulps * torch.finfo(found.dtype).eps * _largest(wide))


def drift(found: Tensor, exact: Tensor) -> float:
    """As `round_off`, for what comes of several updates."""
    return round_off(found, exact, _MOST_ULPS_TRAINED)


def trained_weight(weight: Tensor, steps: int, lr: float) -> Tensor:
    """Each update rounds the weight, or a step of about `lr` where the weight is smaller."""
    return _FLOOR_ULPS / 2 * steps * torch.finfo(weight.dtype).eps * widen(weight).abs().clamp(min=lr)


def computed(value: Tensor, steps: int = 1) -> float:
    """For outputs and running statistics. Infinite entries, as in a mask, must not widen this."""
    if not value.is_floating_point():
        return 0.0
    return _FLOOR_ULPS * steps * torch.finfo(value.dtype).eps * _largest(_finite(widen(value)))


def disagreement(gradients: Mapping[str, Tensor], exact: Mapping[str, Tensor | None]) -> str:
    """A distance of half the digits is no round-off, and must not widen a tolerance."""
    # The largest of all gradients sets the scale: one that is zero in theory, as a bias before a norm, is all noise.
    scale = max(_largest(widen(gradient)) for gradient in gradients.values())
    for name, gradient in gradients.items():
        error = 0.0 if (other := exact[name]) is None else _largest(widen(gradient) - widen(other))
        if not error <= torch.finfo(gradient.dtype).eps ** 0.5 * scale:
            return f"differs from DDP by {error:.3g} in the gradient of {name}"
    return ""


# Against an update rule of torch.optim. The first dimension of `exact` is the step.


def rule_floor(exact: Tensor, start: Tensor) -> Tensor:
    precision = torch.finfo(start.dtype)
    size = torch.maximum(exact.abs(), widen(start).abs()).clamp(min=precision.smallest_normal)
    return _FLOOR_ULPS * precision.eps * size


def rule(exact: Tensor, noisy: Tensor, start: Tensor, lr: float) -> Tensor:
    """`noisy` holds, for each step, copies that suffered one rounding in every value at every step."""
    # An update may fit the dtype only once it is scaled by `lr`, which a correct rule may do last.
    may_overflow = exact.diff(dim=0, prepend=widen(start)[None]).abs() > lr * torch.finfo(start.dtype).max / 2
    floor = rule_floor(exact, start).masked_fill(may_overflow, math.inf)
    spread = (noisy - exact[:, None]).abs().nan_to_num(nan=math.inf, posinf=math.inf).amax(dim=1)
    allowed = (_DRIFT_MULTIPLE * spread + floor).nan_to_num(nan=math.inf, posinf=math.inf)
    # Where the trusted side is NaN in any precision, so must the implementation be.
    return allowed.cummax(dim=0).values.masked_fill(exact.isnan() & noisy.isnan().all(dim=1), 0)


# Against one process that trains on the whole batch

MOST_NOISES = 8  # correct float32 runs lie within about 1 of the baseline, and faulty ones thousands away
FIRST_NOISY_RUNS, MORE_NOISY_RUNS = 3, 20  # in 16 bits, a few runs can all miss the rounding that flips a step


def noise(value: Tensor, dtype: torch.dtype) -> Tensor:
    """One ulp for each element. The mean square counts too, as Adam makes a full step of a gradient near zero."""
    size = _finite(value.abs())
    return torch.finfo(dtype).eps * (size + size.double().square().mean().sqrt().to(size.dtype))


def noises(distance: float, noisy_distance: float, norm: float) -> float:
    """A tensor's distance from the baseline, over that of the furthest noisy run. Noise may never reach a tensor."""
    allowed = noisy_distance + torch.finfo(torch.float32).eps * norm
    return distance / allowed if allowed else math.inf if distance else 0.0


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
