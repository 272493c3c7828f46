"""Every tolerance of the suite. Each is derived from the round-off that the trusted side shows or can suffer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .closeness import widen
from .distances import distance, largest, pieces

# Against plain DDP

_ULPS_PER_ADDITION = 2
_FLOAT64_MULTIPLE = 4  # of the distance between DDP and the same computation in float64
# The comparison with float64 adds at most this. A larger distance is no round-off, and must not widen a tolerance.
_MOST_ULPS = 16
_MOST_ULPS_TRAINED = 1000  # the same after several updates, each of which builds on the round-off of the last
_ULPS_PER_UPDATE = 8  # an update, or a running statistic, is a dozen operations, each rounded by up to half an ulp


def reduction(abs_sum: Tensor, dtype: torch.dtype, additions: float) -> Tensor:
    """Bounds the round-off of a sum of gradients in any order. `abs_sum` is the sum of their absolute values."""
    precision = torch.finfo(dtype)
    return _ULPS_PER_ADDITION * additions * precision.eps * abs_sum.clamp(precision.smallest_normal, precision.max)


def round_off(ddp: Tensor | None, exact: Tensor | None, most_ulps: float = _MOST_ULPS) -> float:
    """What another order of one rank's arithmetic may change in DDP's value. `exact` is the same in float64.

    Elements that are not finite are left out.
    """
    if ddp is None or exact is None:
        return 0.0
    wide = _finite(widen(ddp))
    error = _max_abs(_finite(wide - widen(exact)))
    return _capped_round_off(error, _max_abs(wide), ddp.dtype, most_ulps)


def round_off_after_training(ddp: Tensor, exact: Tensor) -> float:
    """As `round_off`, for a value that several updates have led to."""
    return round_off(ddp, exact, _MOST_ULPS_TRAINED)


def computed(value: Tensor, steps: int = 1) -> float:
    """For outputs and running statistics. Infinite entries, as in a mask, must not widen this."""
    if not value.is_floating_point():
        return 0.0
    return _ULPS_PER_UPDATE * steps * torch.finfo(value.dtype).eps * _max_abs(_finite(widen(value)))


def _capped_round_off(error: float, size: float, dtype: torch.dtype, most_ulps: float = _MOST_ULPS) -> float:
    """`error` is DDP's largest distance from float64, and `size` its largest element."""
    # A ReLU that flips moves a few elements by their whole size, so the distance alone would allow too much.
    return min(_FLOAT64_MULTIPLE * error, most_ulps * torch.finfo(dtype).eps * size)


# Against plain DDP, for a user's own model. `scale` is the largest element of all the model's gradients.

_MOST_UNDECIDABLE = 0.4  # of a gradient's norm, so that half of a gradient is always a fault
_ZERO = 1e-6  # noise in float64 is 2e-9 of that in float32, and a gradient that cancels by chance keeps far more


@dataclass(frozen=True)
class RoundOff:
    """What another order of one rank's arithmetic may change in a gradient.

    An element may be off by `allowed`. Beyond that, round-off and a fault cannot be told apart as long as no element is
    off by more than `undecidable_error`, nor the whole tensor by more than `undecidable_norm`.
    """

    allowed: float
    undecidable_error: float
    undecidable_norm: float
    gradient_is_zero: bool  # in exact arithmetic


def measured_round_off(gradient: Tensor, exact: Tensor, dtype: torch.dtype, scale: float) -> RoundOff:
    """From the distance between DDP's `gradient` and the `exact` one in float64."""
    size = distance(gradient)
    error = distance(gradient, exact)
    if largest(exact) <= _ZERO * size.largest:
        # The gradient is all noise, as for a bias before a norm, so its own size is no measure.
        allowed = max(_FLOAT64_MULTIPLE * error.largest, torch.finfo(dtype).eps * scale)
        return RoundOff(allowed, undecidable_error=0.0, undecidable_norm=0.0, gradient_is_zero=True)
    return RoundOff(
        allowed=_capped_round_off(error.largest, size.largest, dtype),
        undecidable_error=_FLOAT64_MULTIPLE * error.largest,
        undecidable_norm=min(2 * error.norm, _MOST_UNDECIDABLE * size.norm),
        gradient_is_zero=False,
    )


def unmeasured_round_off(gradient: Tensor, dtype: torch.dtype, scale: float) -> RoundOff:
    """Where no computation in a higher precision shows the round-off, nothing is allowed for it."""
    eps = torch.finfo(dtype).eps
    size = largest(gradient)
    may_be_noise = size <= _MOST_ULPS * min(eps, torch.finfo(torch.float32).eps) * scale
    undecidable_error = _MOST_ULPS * eps * size
    if may_be_noise:
        undecidable_error = _FLOAT64_MULTIPLE * size
    return RoundOff(0.0, undecidable_error, undecidable_norm=math.inf, gradient_is_zero=size == 0)


def round_off_from_exact(exact: Tensor, dtype: torch.dtype, scale: float) -> float:
    """How far a gradient in `dtype` may be from the one in float64. One that is zero there may be noise in `dtype`."""
    eps = torch.finfo(dtype).eps
    size = largest(exact)
    if size <= _ZERO * eps * scale:
        return eps * scale
    return eps * _MOST_ULPS * size


def additions_in_a_mean(ranks: int) -> int:
    """One rounding for each rank's term, and one for the division."""
    return ranks + 1


def detection_margin(
    gradient: Tensor, abs_sum: Tensor, dtype: torch.dtype, ranks: int, wrong: Tensor | None = None
) -> float:
    """The `RoundOff.allowed` at which `wrong` would begin to pass for the gradient. The default is half of it."""
    tensors = [gradient, abs_sum]
    if wrong is not None:
        tensors.append(wrong)
    margin = 0.0
    for right_piece, abs_sum_piece, *wrong_pieces in pieces(*tensors):
        wrong_piece = wrong_pieces[0] if wrong_pieces else right_piece / 2
        excess = (wrong_piece - right_piece).abs() - reduction(abs_sum_piece, dtype, additions_in_a_mean(ranks))
        margin = max(margin, _max_abs(excess.clamp(min=0)))
    return margin


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def is_within_16_bits(found: Tensor, expected: Tensor) -> bool:
    """Whether computing in 16 bits could explain the distance."""
    return distance(found, expected).norm <= _MOST_ULPS * torch.finfo(torch.bfloat16).eps * distance(expected).norm


def is_round_off(error_norm: float, dtype: torch.dtype, largest_norm: float) -> bool:
    """Whether round-off can explain a gradient's distance from float64.

    It flips a share of about eps of the ReLUs, which moves the norm by sqrt(eps). The largest norm of all gradients
    sets the scale, since a gradient that is zero in theory is all noise.
    """
    return error_norm <= _FLOAT64_MULTIPLE * torch.finfo(dtype).eps ** 0.5 * largest_norm


# Against the same optimizer, given other groups


def regrouped(weight: Tensor, start: Tensor) -> float:
    """sqrt(eps) times the distance moved, because a kernel that spans all parameters may round differently."""
    return torch.finfo(weight.dtype).eps ** 0.5 * distance(weight, start).norm


# Against an update rule of torch.optim. `exact` has the weights in float64, and its first dimension is the step.

_DRIFT_MULTIPLE = 6  # of the distance between `exact` and its noisy copies


def rule_floor(exact: Tensor, start: Tensor) -> Tensor:
    """The round-off of a single update, which is the least tolerance."""
    precision = torch.finfo(start.dtype)
    size = torch.maximum(exact.abs(), widen(start).abs()).clamp(min=precision.smallest_normal)
    return _ULPS_PER_UPDATE * precision.eps * size


def rule(exact: Tensor, noisy: Tensor, start: Tensor, lr: float) -> Tensor:
    """The tolerance of each element at each step. It does not shrink over time, except where NaN is demanded.

    `noisy` holds, for each step, copies that suffered one rounding in every value at every step.
    """
    # An update may fit the dtype only once it is scaled by `lr`, which a correct rule may do last.
    updates = exact.diff(dim=0, prepend=widen(start)[None])
    may_overflow = updates.abs() > lr * torch.finfo(start.dtype).max / 2
    floor = rule_floor(exact, start).masked_fill(may_overflow, math.inf)
    drift = (noisy - exact[:, None]).abs().nan_to_num(nan=math.inf, posinf=math.inf).amax(dim=1)
    allowed = (_DRIFT_MULTIPLE * drift + floor).nan_to_num(nan=math.inf, posinf=math.inf)
    # Where the trusted side is NaN in any precision, so must the implementation be.
    must_be_nan = exact.isnan() & noisy.isnan().all(dim=1)
    if start.is_complex():
        # A complex product turns an infinity, or a NaN in one part, into NaN in both. Two real products do not.
        nan_may_spread = exact.isinf().any(dim=-1) | (exact[..., 0].isnan() != exact[..., 1].isnan())
        must_be_nan[1:] &= ~nan_may_spread.cummax(dim=0).values[:-1, ..., None]
    return allowed.cummax(dim=0).values.masked_fill(must_be_nan, 0)


# Against one process that trains on the whole batch. The limits are in training/round_off.py, which needs no torch.


def noise(value: Tensor, dtype: torch.dtype) -> Tensor:
    """One ulp of each element, plus one of the root mean square: Adam makes a full step of a gradient near zero."""
    size = _finite(value.abs())
    root_mean_square = size.double().square().mean().sqrt().to(size.dtype)
    return torch.finfo(dtype).eps * (size + root_mean_square)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def _max_abs(tensor: Tensor) -> float:
    if tensor.numel() == 0:
        return 0.0
    return tensor.abs().max().item()
