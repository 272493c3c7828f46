"""Flattens whatever an optimizer holds into copies by path, and says which of them differ."""

import inspect
import logging
import numbers
import random
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance.errors import Mismatch

from . import expect

Inventory = dict[str, Any]

_PLAIN = (numbers.Number, str, bytes, type(None), torch.dtype, torch.device)


class _RandomState(bytes):
    """The position of a random generator, whose bytes tell a reader nothing."""


def take(root: str, value: Any, model: nn.Module) -> Inventory:
    names = {id(param): name for name, param in model.named_parameters()}
    return dict(_leaves(root, value, names, {id(model), *names}))


def _leaves(path: str, value: Any, names: dict[int, str], above: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in above:
        return
    if isinstance(value, Tensor):
        yield path, (value.to_local() if isinstance(value, DTensor) else value).detach().clone()
    elif isinstance(value, _PLAIN):
        yield path, value
    elif isinstance(value, set | frozenset):
        yield path, str(sorted(_key(item, names, 0) for item in value))
    elif isinstance(value, numpy.ndarray):
        yield path, torch.tensor(value.copy()) if value.dtype.kind in "biufc" else repr(value.tolist())
    elif (position := _position(value)) is not None:
        yield path, _RandomState(position)
    else:
        for suffix, item in _children(value, names):
            yield from _leaves(path + suffix, item, names, above | {id(value)})


def _position(value: Any) -> bytes | None:
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return repr(value.getstate()).encode()
    if isinstance(value, numpy.random.Generator):
        return repr(value.bit_generator.state).encode()
    if isinstance(value, numpy.random.RandomState):
        return repr(value.get_state()).encode()
    return None


def _children(value: Any, names: dict[int, str]) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{_key(key, names, index)}]", item) for index, (key, item) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | logging.Logger):
        return []
    # Torch's schedulers leave `_opt_called` on the optimizer, for a warning of theirs.
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items() if name != "_opt_called"]


def _key(key: Any, names: dict[int, str], index: int) -> str:
    """Parameters, and their ids, are other objects in each run."""
    name = names.get(key if isinstance(key, int) else id(key))
    return name or (repr(key) if isinstance(key, (*_PLAIN, tuple)) else str(index))


def differences(actual: Inventory, expected: Inventory) -> Iterator[tuple[str, str]]:
    """Each path of `expected` that `actual` gets wrong, and how. A load may add keys, as torch's add defaults."""
    for path, item in expected.items():
        if how := _difference(actual[path], item) if path in actual else "missing":
            yield path, how


def _difference(actual: Any, expected: Any) -> str:
    if isinstance(expected, _RandomState):
        return "" if actual == expected else "this random generator is at another position"
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        if actual.dtype != expected.dtype:
            return f"{expected.dtype} became {actual.dtype}".replace("torch.", "")
    else:
        actual, expected = _number(actual), _number(expected)  # a load may turn a count into a tensor
        if isinstance(actual, Tensor) or isinstance(expected, Tensor):
            return f"{_kind(expected)} became {_kind(actual)}"
        if actual == expected:
            return ""
    try:
        expect.same("", actual, expected)
    except Mismatch as mismatch:
        return re.sub(" of :", ":", str(mismatch)).lstrip(": ")
    return ""


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _kind(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else f"{value!r:.40}"


def has_generator(found: Inventory) -> bool:
    return any(isinstance(item, _RandomState) for item in found.values())


def is_count(value: Any) -> bool:
    number = _number(value)
    return isinstance(number, int) or (isinstance(number, float) and number.is_integer())


def summarise(actual: Inventory, expected: Inventory) -> dict[str, str]:
    """The differences, with one entry for the same piece of state of all parameters or groups."""
    summary: dict[str, str] = {}
    for path, how in differences(actual, expected):
        summary.setdefault(re.sub(r"\[[^'\"\]]+\]", "[*]", path), how)
    return summary
