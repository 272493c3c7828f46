"""Reaches the tensors of a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn


def map_tensors(function: Callable[[Any], Any], value: Any, leaves: Any = Tensor) -> Any:
    """`value` with `function` applied to each of its `leaves`. Containers are copied, and keep their types."""

    def mapped(item: Any) -> Any:
        return map_tensors(function, item, leaves)

    if isinstance(value, leaves):
        return function(value)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():  # one by one, since some outputs of models refuse `update`
            result[key] = mapped(item)
        return result
    if isinstance(value, Mapping):
        return type(value)({key: mapped(item) for key, item in value.items()})  # type: ignore[call-arg]
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))  # named tuples have `_make`
        return rebuild(map(mapped, value))
    return _map_attributes(mapped, value)


def _map_attributes(function: Callable[[Any], Any], value: Any) -> Any:
    """The object is copied only if one of its attributes changes."""
    result = value
    for name, old in _attributes(value).items():
        new = function(old)
        if new is old:
            continue
        if result is value:
            result = copy.copy(value)
        object.__setattr__(result, name, new)  # a dataclass may be frozen
    return result


def _attributes(value: Any) -> dict[str, Any]:
    """All fields of a dataclass. Another object may refer to anything, so it is entered only if it holds a tensor."""
    if isinstance(value, type | nn.Module):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = dict(getattr(value, "__dict__", {}))
    if _holds_tensor(attributes):
        return attributes
    return {}


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensor, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)
