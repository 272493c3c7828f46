"""Reaches the tensors in a user's batch, whatever holds them.

The reference has a function for this too. The checks do without it, as a user's project may have its own `reference`.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn


def map_tensors(function: Callable[[Any], Any], value: Any, leaves: Any = Tensor) -> Any:
    """A copy of `value` in which `function` has replaced each of the `leaves`. Containers keep their types."""
    if isinstance(value, leaves):
        return function(value)
    parts = _parts(value, leaves)
    if parts is None:
        return value
    return _rebuilt(value, {key: map_tensors(function, part, leaves) for key, part in parts.items()})


def tensors_in(value: Any, leaves: Any = Tensor) -> list[Any]:
    if isinstance(value, leaves):
        return [value]
    parts = _parts(value, leaves) or {}
    return [leaf for part in parts.values() for leaf in tensors_in(part, leaves)]


def _parts(value: Any, leaves: Any) -> Mapping[Any, Any] | None:
    """By key, index or attribute. An object with no leaf in plain sight is not entered: it may refer to anything."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | nn.Module):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    return attributes if _in_plain_sight(attributes, leaves) else None


def _in_plain_sight(value: Any, leaves: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_in_plain_sight(item, leaves) for item in value)
    return isinstance(value, leaves)


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    if isinstance(value, list | tuple):
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind(parts)
    rebuilt = copy.copy(value)
    # Some outputs of models refuse `update`, and a dataclass may be frozen.
    put = kind.__setitem__ if isinstance(value, Mapping) else object.__setattr__
    for key, part in parts.items():
        put(rebuilt, key, part)
    return rebuilt
