"""Finds the first place where two values differ, and puts it in words."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 120
_brief.maxlist = _brief.maxdict = 16


@dataclass(frozen=True)
class Difference:
    """`what` names the value, and `index` the element of a tensor. `remark` may say how large the difference is."""

    what: str
    actual: Any
    expected: Any
    index: tuple[int, ...] = ()
    remark: str = ""

    def __str__(self) -> str:
        text = self.what
        if self.index:
            text += f" at {list(self.index)}"
        text += f": expected {_brief.repr(self.expected)}, got {_brief.repr(self.actual)}"
        if self.remark:
            text += f" ({self.remark})"
        return text


def at_element(what: str, actual: Tensor, expected: Tensor, position: int, remark: str = "") -> Difference:
    """`position` counts the elements as `flatten()` would."""
    index = tuple(int(at) for at in torch.unravel_index(torch.tensor(position), expected.shape))
    return Difference(what, actual[index].item(), expected[index].item(), index, remark)


def largest_difference(what: str, actual: Tensor, expected: Tensor, remark: str = "") -> Difference:
    """For tensors that are known to differ. A NaN on one side counts as the largest."""
    if actual.shape != expected.shape:
        return Difference(f"the shape of {what}", list(actual.shape), list(expected.shape))
    if actual.dtype != expected.dtype and torch.equal(actual, expected):
        return Difference(f"the dtype of {what}", actual.dtype, expected.dtype)
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    error = (actual.to(wide) - expected.to(wide)).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    error[(actual == expected) | (actual.isnan() & expected.isnan())] = 0
    return at_element(what, actual, expected, int(error.argmax()), remark)
