"""Takes arguments in, so that they can be read again and the caller cannot change them afterwards."""

import copy
import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn


def as_list(what: str, values: Any) -> list[Any]:
    """The items of an iterable. Refuses those that would give something else than the caller meant."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{what} is a {type(values).__name__}: pass a list, even of one item")
    refuse_used_generator(what, values)
    return list(values)


def refuse_used_generator(what: str, values: object) -> None:
    if inspect.isgenerator(values) and inspect.getgeneratorstate(values) == inspect.GEN_CLOSED:
        raise ValueError(f"{what} is a generator that has been used up: pass a list, which can be read twice")


def copy_options(value: Any) -> Any:
    """Copies containers, tensors and arrays. Other objects, such as a process group or a parameter, stay shared."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.clone()
    if isinstance(value, set) or (numpy is not None and isinstance(value, numpy.ndarray)):
        return copy.copy(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = copy_options(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(copy_options, value))
    return value
