"""Comparison within tolerances, step by step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.errors import Mismatch

from . import tally
from .difference import Difference, at_element, first_difference, metadata_difference


@dataclass(frozen=True)
class Measurement:
    """The element of a tensor whose `ratio` of error to tolerance is largest. `difference` is None if it passes."""

    ratio: float = 0.0
    error: float = 0.0
    tolerance: float = 0.0
    difference: Difference | None = None


class Closeness:
    """Collects comparisons by step. `conclude` reports the earliest that failed, with the error at every step."""

    def __init__(self) -> None:
        self._worst_by_step: dict[int, tuple[float, float, float]] = {}  # ratio, error and tolerance
        self._phase = 0
        self._first: Difference | None = None
        self._first_step = 0
        self._first_phase = 0

    def add(self, step: int, what: str, actual: Tensor | None, expected: Tensor | None, tolerance: Any) -> None:
        """Compares one tensor at one step."""
        self.record(step, measure(what, actual, expected, tolerance))

    def add_steps(self, what: str, actual: Tensor, expected: Tensor, tolerance: Any) -> None:
        """Compares widened tensors whose first dimension is the step, counted from 1."""
        for step, measurement in enumerate(_measure_steps(what, actual, expected, tolerance), 1):
            self.record(step, measurement)

    def record(self, step: int, measurement: Measurement) -> None:
        tally.compared()
        if measurement.error or measurement.tolerance:
            sizes = (measurement.ratio, measurement.error, measurement.tolerance)
            self._worst_by_step[step] = max(self._worst_by_step.get(step, sizes), sizes)
        if measurement.difference is None:
            return
        if self._first is None or step < self._first_step:
            self._first = measurement.difference
            self._first_step = step
            self._first_phase = self._phase

    def next_phase(self) -> None:
        """What is added from now on happened later within its step. Of all ranks, the earliest is reported."""
        self._phase += 1

    def conclude(self) -> None:
        """Raises `Mismatch` if any comparison failed."""
        if self._first is None:
            return
        errors = []
        for step in range(1, max(self._worst_by_step, default=0) + 1):
            _, error, tolerance = self._worst_by_step.get(step, (0.0, 0.0, 0.0))
            errors.append((error, tolerance))
        raise Mismatch(f"step {self._first_step}: {self._first}", errors, (self._first_step, self._first_phase))


def widen(tensor: Tensor) -> Tensor:
    """A copy that is dense, real and in float64. A complex tensor gets a last dimension of two."""
    dense = tensor.detach().to_dense()
    if dense.is_complex():
        dense = torch.view_as_real(dense.resolve_conj())
    return dense.to(torch.float64, copy=True)


def measure(what: str, actual: Tensor | None, expected: Tensor | None, tolerance: Any) -> Measurement:
    """Compares one tensor. None, integers and what is not finite must be the same on both sides."""
    if actual is None or expected is None or not (expected.is_floating_point() or expected.is_complex()):
        return Measurement(difference=first_difference(what, actual, expected))
    difference = metadata_difference(what, actual, expected)
    if difference is not None:
        return Measurement(difference=difference)
    if expected.numel() == 0 or (not actual.is_sparse and torch.equal(actual, expected)):
        return Measurement()
    return _measure_steps(what, widen(actual)[None], widen(expected)[None], tolerance)[0]


def element_errors(actual: Tensor, expected: Tensor, tolerance: Tensor) -> Tensor:
    """The absolute errors of widened tensors. NaN equals only NaN, and an infinite tolerance accepts anything."""
    error = (actual - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return error.masked_fill(equal | tolerance.isposinf(), 0)


def describe_error(error: float, tolerance: float) -> str:
    """The remark of a `Difference` that is beyond its tolerance."""
    return f"off by {error:.3g}, tolerance {tolerance:.3g}"


def _measure_steps(what: str, actual: Tensor, expected: Tensor, tolerance: Any) -> list[Measurement]:
    """One for each step. Only the first step that fails gets a `difference`, since a run can be long."""
    if expected.numel() == 0:
        return []
    tolerances = torch.as_tensor(tolerance, dtype=torch.float64, device=expected.device).expand_as(expected)
    errors = element_errors(actual, expected, tolerances)

    # From here on, a row holds the elements of one step.
    errors = errors.reshape(len(expected), -1)
    tolerances = tolerances.nan_to_num(nan=0.0, posinf=math.inf).reshape(len(expected), -1)
    ratios, positions = (errors / tolerances).nan_to_num(nan=0.0).max(dim=1, keepdim=True)
    worst_elements = torch.cat([ratios, errors.gather(1, positions), tolerances.gather(1, positions)], dim=1)

    measurements = []
    has_failed = False
    for row, (ratio, error, allowed) in enumerate(worst_elements.tolist()):
        difference = None
        if ratio > 1 and not has_failed:
            has_failed = True
            remark = describe_error(error, allowed)
            difference = at_element(what, actual[row], expected[row], int(positions[row]), remark)
        measurements.append(Measurement(ratio, error, allowed, difference))
    return measurements
