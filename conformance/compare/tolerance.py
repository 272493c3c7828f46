"""Every tolerance of the suite. Each is derived from the round-off that the trusted side shows or can suffer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .closeness import widen

_ULPS = 2  # for each addition in a reduction
_MULTIPLE = 4  # of the distance between the judge and a computation in float64
_MOST_ULPS = 16  # a larger distance is a disagreement, which must not widen a tolerance
_MOST_ULPS_TRAINED = 1000  # the same after several updates, each of which builds on the round-off of the last
_FLOOR_ULPS = 8  # an update, or a running statistic, is a dozen operations, each rounded by up to half of one
_DRIFT_MULTIPLE = 6  # of the drift of an update rule's noisy copies
_MOST_UNSURE = 0.4  # of a gradient's norm, so that half of a gradient is always a fault
_ZERO = 1e-6  # noise in float64 is 2e-9 of that in float32, and a gradient that cancels by chance keeps far more
_PIECE = 1 << 17  # elements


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


def computed(value: Tensor, steps: int = 1) -> float:
    """For outputs and running statistics. Infinite entries, as in a mask, must not widen this."""
    if not value.is_floating_point():
        return 0.0
    return _FLOOR_ULPS * steps * torch.finfo(value.dtype).eps * _largest(_finite(widen(value)))


# Against plain DDP, for a user's own model. A tensor may be most of the memory, so it is widened piece by piece.


@dataclass(frozen=True)
class Leeway:
    """Room beside DDP's gradient for another order of one rank's arithmetic.

    An element may be off by `allowed`. Beyond that, round-off and a fault cannot be told apart as long as no element is
    off by more than `unsure`, nor the whole tensor by more than `unsure_norm`. `zero` says that the true gradient is.
    """

    allowed: float
    unsure: float
    unsure_norm: float
    zero: bool


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same elements of each, flat, widened and on the CPU."""
    dense = (tensor.detach().to_dense().resolve_conj() for tensor in tensors)
    flat = ((torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten() for tensor in dense)
    for parts in zip(*(tensor.split(_PIECE) for tensor in flat), strict=True):
        yield tuple(widen(part.cpu()) for part in parts)


def largest(tensor: Tensor) -> float:
    return distance(tensor)[0]


def distance(tensor: Tensor, other: Tensor | None = None) -> tuple[float, float]:
    """From `other`, or from zero: in the element that is furthest, and as a norm. NaN is infinitely far."""
    furthest, norm = 0.0, 0.0
    for piece, *rest in pieces(tensor) if other is None else pieces(tensor, other):
        error = (piece - rest[0] if rest else piece).nan_to_num(math.inf, math.inf, math.inf)
        furthest, norm = max(furthest, _largest(error)), math.hypot(norm, error.norm().item())
    return furthest, norm


def mean_of(mass: Tensor, dtype: torch.dtype, ranks: int) -> Tensor:
    """Bounds a mean over the ranks: the additions, and one division."""
    return reduction(mass, dtype, ranks + 1)


def margin(gradient: Tensor, mass: Tensor, dtype: torch.dtype, ranks: int, wrong: Tensor | None = None) -> float:
    """The leeway at which `wrong`, or else half of the gradient, would begin to pass for it."""
    excess = (
        ((rest[0] if rest else value / 2) - value).abs() - mean_of(size, dtype, ranks)
        for value, size, *rest in pieces(gradient, mass, *([] if wrong is None else [wrong]))
    )
    return max(_largest(piece.clamp(min=0)) for piece in excess)


def measured_leeway(gradient: Tensor, exact: Tensor, dtype: torch.dtype, scale: float) -> Leeway:
    """From the distance to float64. `scale` is the largest element of all gradients."""
    eps, (size, norm), (error, error_norm) = torch.finfo(dtype).eps, distance(gradient), distance(gradient, exact)
    if largest(exact) <= _ZERO * size:  # all noise, as for a bias before a norm, so its own size is no measure
        return Leeway(max(_MULTIPLE * error, eps * scale), 0.0, 0.0, zero=True)
    # A ReLU that flips moves a few elements by their whole size, so the distance must not widen this without end.
    allowed = min(_MULTIPLE * error, _MOST_ULPS * eps * size)
    return Leeway(allowed, _MULTIPLE * error, min(2 * error_norm, _MOST_UNSURE * norm), zero=False)


def unmeasured_leeway(gradient: Tensor, dtype: torch.dtype, scale: float) -> Leeway:
    """Where no computation in a higher precision shows the round-off, nothing is allowed for it."""
    eps, size = torch.finfo(dtype).eps, largest(gradient)
    may_be_noise = size <= _MOST_ULPS * min(eps, torch.finfo(torch.float32).eps) * scale
    return Leeway(0.0, _MULTIPLE * size if may_be_noise else _MOST_ULPS * eps * size, math.inf, zero=size == 0)


def beside_exact(exact: Tensor, dtype: torch.dtype, scale: float) -> float:
    """The leeway beside a computation in float64. A gradient that is zero there may be noise in `dtype`."""
    size = largest(exact)
    return torch.finfo(dtype).eps * (scale if size <= _ZERO * torch.finfo(dtype).eps * scale else _MOST_ULPS * size)


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def is_slight(found: Tensor, expected: Tensor) -> bool:
    """Whether computing in 16 bits could explain the distance."""
    return distance(found, expected)[1] <= _MOST_ULPS * torch.finfo(torch.bfloat16).eps * distance(expected)[1]


def is_round_off(error_norm: float, dtype: torch.dtype, largest_norm: float) -> bool:
    """A share of about eps of the ReLUs flip, which moves the norm by the root of that."""
    # The largest of all gradients sets the scale, since one that is zero in theory is all noise.
    return error_norm <= _MULTIPLE * torch.finfo(dtype).eps ** 0.5 * largest_norm


# Against the same optimizer, given other groups


def regrouped(weight: Tensor, start: Tensor) -> float:
    """A kernel that spans all parameters may round otherwise. That leaves half of the digits of the way so far."""
    return torch.finfo(weight.dtype).eps ** 0.5 * distance(weight, start)[1]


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
    certain = exact.isnan() & noisy.isnan().all(dim=1)
    if start.is_complex():
        # A complex product turns an infinity, or a NaN in one part, into NaN in both. Two real products do not.
        spreads = exact.isinf().any(dim=-1) | (exact[..., 0].isnan() != exact[..., 1].isnan())
        certain[1:] &= ~spreads.cummax(dim=0).values[:-1, ..., None]
    return allowed.cummax(dim=0).values.masked_fill(certain, 0)


# Against one process that trains on the whole batch

MOST_NOISES = 8  # correct float32 runs lie within about 1 of the baseline, and faulty ones thousands away
# Two numbers have one sum. From three ranks on, DDP's last bits depend on its buckets, which it rearranges after its
# first step, and so does a DDP that has just resumed.
MOST_RANKS_WITH_ONE_SUM = 2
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
