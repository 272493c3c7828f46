"""Compares a gradient with plain DDP's. The part `replicate` and `check_model` both judge by this."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import tolerance
from .closeness import Measurement, describe_error, element_errors
from .difference import Difference, index_of
from .distances import pieces, widened_shape


@dataclass(frozen=True)
class GradientMeasurement(Measurement):
    """`excess` is the most by which any element's error exceeds the round-off of the reduction."""

    excess: float = 0.0


@dataclass(frozen=True)
class ExpectedGradient:
    """A gradient that was averaged over the ranks, and what its tolerance is made of.

    An element may be off by the round-off of a sum that is taken in another order, plus `round_off`.

    Attributes:
        value: The gradient.
        abs_sum: The mean over the ranks of the absolute values that went into each element, as real numbers.
        dtype: The coarsest dtype that the reduction may use.
        world_size: The number of ranks that `abs_sum` is the mean of.
        additions: How many roundings the reduction may make.
        round_off: What one rank's own arithmetic may add, as DDP's distance from float64 shows.
    """

    value: Tensor
    abs_sum: Tensor
    dtype: torch.dtype
    world_size: int
    additions: float
    round_off: float = 0.0

    def measure(self, what: str, actual: Tensor) -> GradientMeasurement:
        """`actual` must have the shape of the gradient."""
        if actual.numel() == 0 or (not actual.is_sparse and torch.equal(actual, self.value)):
            return GradientMeasurement()
        shape = widened_shape(self.value)
        worst = Measurement()
        excess = 0.0
        start = 0
        for found, wanted, abs_sum in pieces(actual, self.value, self.abs_sum.expand(shape)):
            reduction = tolerance.reduction(abs_sum, self.dtype, self.additions)
            allowed = reduction + self.round_off
            errors = element_errors(found, wanted, allowed)
            errors[self._overflowed_in_another_order(found, wanted, abs_sum)] = 0
            excess = max(excess, float((errors - reduction).max()))

            ratios = (errors / allowed).nan_to_num(nan=0.0)
            at = int(ratios.argmax())
            if start == 0 or ratios[at] > worst.ratio:
                difference = None
                if ratios[at] > 1:
                    remark = describe_error(float(errors[at]), float(allowed[at]))
                    index = index_of(start + at, shape)
                    difference = Difference(what, float(found[at]), float(wanted[at]), index, remark)
                worst = Measurement(float(ratios[at]), float(errors[at]), float(allowed[at]), difference)
            start += len(errors)
        return GradientMeasurement(worst.ratio, worst.error, worst.tolerance, worst.difference, excess)

    def _overflowed_in_another_order(self, found: Tensor, wanted: Tensor, abs_sum: Tensor) -> Tensor:
        """Finite terms can overflow in one order and not in another, and that infinity can meet the opposite one.

        In such an element, NaN and an infinity count as equal. The two infinities never do.
        """
        may_overflow = abs_sum * self.world_size >= torch.finfo(self.dtype).max  # if it adds before it divides
        nan_against_infinity = (found.isnan() & wanted.isinf()) | (found.isinf() & wanted.isnan())
        return may_overflow & nan_against_infinity
