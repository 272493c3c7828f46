"""Comparison within tolerances, step by step."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.errors import Mismatch

from . import tally
from .expect import at_index, differs, same, same_form


def widen(tensor: Tensor) -> Tensor:
    """Dense, real and in float64."""
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).to(torch.float64, copy=True)


class Closeness:
    """Compares tensors step by step within tolerances, and reports the first that diverges with the whole course."""

    def __init__(self) -> None:
        self._worst: dict[int, tuple[float, float, float]] = {}
        self._first: tuple[int, str, int] | None = None
        self._phase = 0

    def add(
        self,
        step: int,
        what: str,
        actual: Tensor | None,
        expected: Tensor | None,
        tolerance: Any,
        may_overflow: Tensor | bool = False,
    ) -> None:
        """One tensor at one step. What is not finite must be the same on both sides.

        `may_overflow` marks sums whose finite terms can overflow in some order. That infinity can meet the opposite
        one, so there NaN and an infinity are equal. The two infinities never are.
        """
        try:
            if actual is None or expected is None or not (expected.is_floating_point() or expected.is_complex()):
                return same(what, actual, expected)
            same_form(what, actual, expected)
        except Mismatch as mismatch:
            return self._diverged(step, str(mismatch))
        if actual.is_sparse or not torch.equal(actual, expected):
            self.add_course(what, widen(actual)[None], widen(expected)[None], tolerance, step, may_overflow)

    def add_course(
        self,
        what: str,
        actual: Tensor,
        expected: Tensor,
        tolerance: Any,
        first_step: int = 1,
        may_overflow: Tensor | bool = False,
    ) -> None:
        """Widened tensors whose first dimension is the step. An infinite tolerance accepts anything, even NaN."""
        if expected.numel() == 0:
            return
        tally.compared()
        tolerance = torch.as_tensor(tolerance, dtype=torch.float64, device=expected.device).expand_as(expected)
        error = (actual - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        equal = (actual == expected) | (actual.isnan() & expected.isnan())
        reordered = ((actual.isnan() & expected.isinf()) | (actual.isinf() & expected.isnan())) & may_overflow
        error = error.masked_fill(tolerance.isposinf() | equal | reordered, 0)
        tolerance = tolerance.nan_to_num(nan=0.0, posinf=math.inf)
        excess, where = (error / tolerance).nan_to_num(nan=0.0).reshape(len(expected), -1).max(dim=1, keepdim=True)
        columns = (excess, *(values.reshape(len(expected), -1).gather(1, where) for values in (error, tolerance)))
        for offset, row in enumerate(torch.cat(columns, dim=1).tolist()):
            step = first_step + offset
            self._worst[step] = max(self._worst.get(step, (-1.0, 0.0, 0.0)), tuple(row))
            if row[0] > 1 and (self._first is None or step < self._first[0]):
                index = tuple(int(at) for at in torch.unravel_index(where[offset, 0], expected.shape[1:]))
                found = differs(
                    f"{what}{at_index(index)}", actual[offset][index].item(), expected[offset][index].item()
                )
                self._diverged(step, f"{found} (off by {row[1]:.3g}, tolerance {row[2]:.3g})")

    def next_phase(self) -> None:
        """What is added from now on happened later within its step."""
        self._phase += 1

    def _diverged(self, step: int, message: str) -> None:
        if self._first is None or step < self._first[0]:
            self._first = (step, message, self._phase)

    def conclude(self) -> None:
        if self._first is not None:
            steps = range(1, max(self._worst, default=0) + 1)
            course = [self._worst.get(step, (0.0, 0.0, 0.0))[1:] for step in steps]
            raise Mismatch(f"step {self._first[0]}: {self._first[1]}", course, (self._first[0], self._first[2]))
