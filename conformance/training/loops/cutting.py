"""Draws a user's batches once, and cuts them by rows."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.compare.containers import map_tensors, tensors_in
from conformance.errors import UsageError
from conformance.ranks import sending
from conformance.record import measuring
from conformance.record.generators import seed_everything

from ..rows import other_order
from .batches import PickledBatch

_ARRAYS = (Tensor, numpy.ndarray)


def piece(batch: PickledBatch, index: int, pieces: int, device: torch.device, shuffles: bool) -> Any:
    """A copy. What has no rows, such as a number, goes to every piece."""
    start, stop = index * batch.rows // pieces, (index + 1) * batch.rows // pieces

    def cut(array: Any) -> Any:
        if shuffles and array.ndim:
            array = array[other_order(batch.rows)]
        rows = array[start:stop] if array.ndim else array
        if not isinstance(rows, Tensor):
            return rows.copy()
        return rows.detach().to(device, copy=True).requires_grad_(array.requires_grad)

    return map_tensors(cut, pickle.loads(batch.pickled), _ARRAYS)


def draw(batch: Callable[[int], Any], step: int) -> PickledBatch:
    """Once for all runs, because `batch` may keep a generator or an iterator of its own."""
    seed_everything("batch", step)
    value = batch(step)
    arrays = tensors_in(value, _ARRAYS)
    if any(isinstance(array, Tensor) and array.layout != torch.strided for array in arrays):
        raise UsageError(f"batch({step}) cannot be cut by rows: it holds a sparse or nested tensor, so make it dense")
    arrays = [array for array in arrays if array.ndim]
    lengths = sorted({len(array) for array in arrays})
    if len(lengths) != 1 or lengths[0] == 0:
        found = f"tensors of {' and '.join(map(str, lengths))} rows" if lengths else "no tensor that has rows"
        raise UsageError(
            f"batch({step}) cannot be cut by rows: the {type(value).__name__} that it returned holds {found}. "
            "All of its tensors need the same first dimension, of at least 1"
        )
    return PickledBatch(sending.pickled(value), lengths[0], _period(arrays, lengths[0]))


def _period(arrays: list[Any], rows: int) -> int:
    for period in range(1, rows):
        if rows % period == 0 and all(_are_equal(array[period:], array[:-period]) for array in arrays):
            return period
    return rows


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return measuring.digest(one) == measuring.digest(other)
    return numpy.array_equal(one, other)
