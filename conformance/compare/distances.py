"""Sizes of tensors, and distances between them. One may take most of the memory, so it is widened piece by piece."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .closeness import widen

_ELEMENTS_IN_A_PIECE = 1 << 17


class Distance(NamedTuple):
    largest: float  # of any one element
    norm: float


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same range of elements of each tensor: flat, widened and on the CPU."""
    splits = []
    for tensor in tensors:
        dense = tensor.detach().to_dense().resolve_conj()
        if dense.is_complex():
            dense = torch.view_as_real(dense)
        splits.append(dense.flatten().split(_ELEMENTS_IN_A_PIECE))
    for parts in zip(*splits, strict=True):
        yield tuple(widen(part.cpu()) for part in parts)


def distance(tensor: Tensor, other: Tensor | None = None) -> Distance:
    """From `other`, or from zero. NaN is infinitely far."""
    largest_error = 0.0
    norm = 0.0
    for error in _errors(tensor, other):
        if error.numel():
            error = error.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf)
            largest_error = max(largest_error, error.abs().max().item())
            norm = math.hypot(norm, error.norm().item())
    return Distance(largest_error, norm)


def largest(tensor: Tensor) -> float:
    """The largest absolute value, or infinity if there is a NaN."""
    return distance(tensor).largest


def widened_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_complex():
        return (*tensor.shape, 2)
    return tuple(tensor.shape)


def _errors(tensor: Tensor, other: Tensor | None) -> Iterator[Tensor]:
    if other is None:
        for (piece,) in pieces(tensor):
            yield piece
    else:
        for piece, other_piece in pieces(tensor, other):
            yield piece - other_piece
