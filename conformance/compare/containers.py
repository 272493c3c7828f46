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
    mapped = {key: map_tensors(function, part, leaves) for key, part in parts.items()}
    return _rebuilt(value, mapped)


def tensors_in(value: Any, leaves: Any = Tensor) -> list[Any]:
    """All `leaves` in `value`, in the order in which `map_tensors` visits them."""
    if isinstance(value, leaves):
        return [value]
    found = []
    parts = _parts(value, leaves) or {}
    for part in parts.values():
        found += tensors_in(part, leaves)
    return found


def _parts(value: Any, leaves: Any) -> Mapping[Any, Any] | None:
    """What `value` holds, by key, index or attribute. None if it is not to be entered.

    An arbitrary object may refer to anything, so it is entered only if a leaf is in its own attributes.
    """
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | nn.Module):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    if _holds_leaf(attributes, leaves):
        return attributes
    return None


def _holds_leaf(value: Any, leaves: Any) -> bool:
    """Looks through dicts, lists and tuples only."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_holds_leaf(item, leaves) for item in value)
    return isinstance(value, leaves)


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    if isinstance(value, list | tuple):
        if hasattr(kind, "_fields"):  # a named tuple
            return kind(*parts.values())
        return kind(parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return kind(parts)
    rebuilt = copy.copy(value)
    for key, part in parts.items():
        if isinstance(value, Mapping):
            rebuilt[key] = part  # one by one, because some outputs of models refuse `update`
        else:
            object.__setattr__(rebuilt, key, part)  # a dataclass may be frozen
    return rebuilt
