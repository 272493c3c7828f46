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
        return getattr(value, "_make", type(value))(map(mapped, value))  # named tuples have `_make`
    changed = {name: new for name, item in _attributes(value).items() if (new := mapped(item)) is not item}
    result = copy.copy(value) if changed else value
    for name, item in changed.items():
        object.__setattr__(result, name, item)  # a dataclass may be frozen
    return result


def _attributes(value: Any) -> dict[str, Any]:
    """Of a dataclass, all. Of another object, those that are plainly data, since it may refer to anything."""
    if isinstance(value, type | nn.Module):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    return dict(attributes) if any(map(_holds_tensor, attributes.values())) else {}


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tensor, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)
