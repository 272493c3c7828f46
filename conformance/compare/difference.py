"""Finds the first place where two values differ, and puts it in words."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance._torch_private import ShardedTensor

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
DISTRIBUTED_TENSORS = (ShardedTensor, DTensor)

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
        place = self.what
        if self.index:
            place = f"{place} at {list(self.index)}".lstrip()
        text = f"expected {_brief.repr(self.expected)}, got {_brief.repr(self.actual)}"
        if place:
            text = f"{place}: {text}"
        if self.remark:
            text += f" ({self.remark})"
        return text


def first_difference(what: str, actual: Any, expected: Any) -> Difference | None:
    """Compares to the last bit, with types, dtypes and devices, through any nesting. NaN equals NaN."""
    # Plain tensors are by far the commonest, and `isinstance` is slow on them.
    if type(expected) in _PLAIN_TENSORS and type(actual) in _PLAIN_TENSORS:
        return _tensor_difference(what, actual, expected)
    if isinstance(expected, DISTRIBUTED_TENSORS) or isinstance(actual, DISTRIBUTED_TENSORS):
        return first_difference(what, local_contents(actual), local_contents(expected))
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        return _tensor_difference(what, actual, expected)
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        return _mapping_difference(what, actual, expected)
    if type(actual) is not type(expected):
        remark = f"{type(actual).__name__} in place of {type(expected).__name__}"
        return Difference(what, actual, expected, remark=remark)
    if isinstance(expected, list | tuple):
        return _sequence_difference(what, actual, expected)
    if actual != expected and not (_is_nan(actual) and _is_nan(expected)):
        return Difference(what, actual, expected)
    return None


def metadata_difference(what: str, actual: Tensor, expected: Tensor) -> Difference | None:
    """Compares the shape, dtype, layout and device."""
    for name in ("shape", "dtype", "layout", "device"):
        if getattr(actual, name) != getattr(expected, name):
            return Difference(_attribute_of(name, what), getattr(actual, name), getattr(expected, name))
    return None


def local_contents(value: Any) -> Any:
    """Of a distributed tensor, a dict of its layout and this rank's numbers. Any other value is returned as it is."""
    if isinstance(value, ShardedTensor):
        return {f"shard at {shard.metadata.shard_offsets}": shard.tensor for shard in value.local_shards()}
    if isinstance(value, DTensor):
        layout = f"{value.placements} over {value.device_mesh.mesh.tolist()}"
        return {"placements": layout, "local": value.to_local().detach().clone()}
    return value


def index_of(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The index of the element that `flatten()` puts at `position`."""
    return tuple(map(int, torch.unravel_index(torch.tensor(position), shape)))


def at_element(what: str, actual: Tensor, expected: Tensor, position: int, remark: str = "") -> Difference:
    """`position` counts the elements as `flatten()` would."""
    index = index_of(position, expected.shape)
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


def _tensor_difference(what: str, actual: Tensor, expected: Tensor) -> Difference | None:
    difference = metadata_difference(what, actual, expected)
    if difference is not None:
        return difference
    if expected.layout != torch.strided:
        actual = actual.detach().to_dense()
        expected = expected.detach().to_dense()
    if torch.equal(actual, expected):
        return None
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not wrong.any():
        return None
    first_wrong = int(wrong.flatten().nonzero()[0])
    return at_element(what, actual, expected, first_wrong)


def _mapping_difference(what: str, actual: Mapping[Any, Any], expected: Mapping[Any, Any]) -> Difference | None:
    if actual.keys() != expected.keys():
        return Difference(_attribute_of("keys", what), list(actual), list(expected))
    for key, item in expected.items():
        difference = first_difference(f"{what}[{key!r}]", actual[key], item)
        if difference is not None:
            return difference
    return None


def _sequence_difference(what: str, actual: Sequence[Any], expected: Sequence[Any]) -> Difference | None:
    if len(actual) != len(expected):
        return Difference(what, actual, expected)
    for index, item in enumerate(expected):
        difference = first_difference(f"{what}[{index}]", actual[index], item)
        if difference is not None:
            return difference
    return None


def _attribute_of(name: str, what: str) -> str:
    """`what` is empty where the caller names the value itself."""
    if not what:
        return f"the {name}"
    return f"the {name} of {what}"


def _is_nan(value: Any) -> bool:
    return value != value
