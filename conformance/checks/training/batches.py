"""Draws a user's batches once, and cuts them by rows."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.compare.containers import map_tensors, tensors_in
from conformance.errors import UsageError
from conformance.ranks import sending
from conformance.training.baseline import identical
from conformance.record.generators import seed_everything

_ARRAYS = (Tensor, numpy.ndarray)


@dataclass(frozen=True)
class Batch:
    """It stays pickled outside the workers. After `period` rows it repeats itself, if that is less than `rows`."""

    pickled: bytes
    rows: int
    period: int

    def piece(self, index: int, pieces: int, device: torch.device) -> Any:
        """A copy. What has no rows, such as a number, goes to every piece."""
        start, stop = (at * self.rows // pieces for at in (index, index + 1))

        def cut(array: Any) -> Any:
            rows = array[start:stop] if array.ndim else array
            if not isinstance(rows, Tensor):
                return rows.copy()
            return rows.detach().to(device, copy=True).requires_grad_(array.requires_grad)

        return map_tensors(cut, pickle.loads(self.pickled), _ARRAYS)

    def tells_pieces_apart(self, pieces: int) -> bool:
        return (self.rows // pieces) % self.period != 0


def draw(batch: Callable[[int], Any], step: int) -> Batch:
    """Once for all runs, because `batch` may keep a generator or an iterator of its own."""
    seed_everything("batch", step)
    value = batch(step)
    arrays = tensors_in(value, _ARRAYS)
    if any(isinstance(array, Tensor) and array.layout != torch.strided for array in arrays):
        raise UsageError(f"batch({step}) cannot be cut by rows: it holds a sparse or nested tensor, so make it dense")
    arrays = [array for array in arrays if array.ndim]
    rows = sorted({len(array) for array in arrays})
    if len(rows) != 1 or not rows[0]:
        found = f"tensors of {' and '.join(map(str, rows))} rows" if rows else "no tensor that has rows"
        raise UsageError(
            f"batch({step}) cannot be cut by rows: the {type(value).__name__} that it returned holds {found}. "
            "All of its tensors need the same first dimension, of at least 1"
        )
    periods = (n for n in range(1, rows[0] + 1) if rows[0] % n == 0 and all(_repeats(array, n) for array in arrays))
    return Batch(sending.pickled(value), rows[0], next(periods))


def _repeats(array: Any, period: int) -> bool:
    later, earlier = array[period:], array[: len(array) - period]
    return identical(later, earlier) if isinstance(array, Tensor) else numpy.array_equal(later, earlier)
