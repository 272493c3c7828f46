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

from .difference import first_difference

Inventory = dict[str, Any]

_PLAIN = (numbers.Number, str, bytes, type(None), torch.dtype, torch.device)


class _RandomState(bytes):
    """The state of a random generator. It is marked, because its bytes would tell a reader nothing."""


def take(root: str, value: Any, model: nn.Module) -> Inventory:
    """Copies of the tensors and plain values in `value`, by paths that start with `root`. The model is left out."""
    names = {id(param): name for name, param in model.named_parameters()}
    return dict(_leaves(root, value, names, {id(model), *names}))


def _leaves(path: str, value: Any, names: dict[int, str], skipped: set[int]) -> Iterator[tuple[str, Any]]:
    """`names` has the parameters' names by id. `skipped` has the ids of the model and of what holds `value`."""
    if id(value) in skipped:
        return
    if isinstance(value, DTensor):
        yield path, value.to_local().detach().clone()
    elif isinstance(value, Tensor):
        yield path, value.detach().clone()
    elif isinstance(value, _PLAIN):
        yield path, value
    elif isinstance(value, set | frozenset):
        yield path, str(sorted(_key(item, names, 0) for item in value))
    elif isinstance(value, numpy.ndarray):
        yield path, _copy_of_array(value)
    else:
        state = _generator_state(value)
        if state is not None:
            yield path, _RandomState(state)
            return
        for suffix, item in _children(value, names):
            yield from _leaves(path + suffix, item, names, skipped | {id(value)})


def _copy_of_array(array: numpy.ndarray) -> Tensor | str:
    holds_numbers = array.dtype.kind in "biufc"
    if holds_numbers:
        return torch.tensor(array.copy())
    return repr(array.tolist())


def _generator_state(value: Any) -> bytes | None:
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return repr(value.getstate()).encode()
    if isinstance(value, numpy.random.Generator):
        return repr(value.bit_generator.state).encode()
    if isinstance(value, numpy.random.RandomState):
        return repr(value.get_state()).encode()
    return None


def _children(value: Any, names: dict[int, str]) -> Iterator[tuple[str, Any]]:
    """Each item or attribute, with what it adds to the path."""
    if isinstance(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            yield f"[{_key(key, names, index)}]", item
    elif isinstance(value, list | tuple | deque):
        for index, item in enumerate(value):
            yield f"[{index}]", item
    elif not (inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | logging.Logger)):
        for name, item in getattr(value, "__dict__", {}).items():
            if name != "_opt_called":  # torch's schedulers leave it on the optimizer, for a warning of theirs
                yield f".{name}", item


def _key(key: Any, names: dict[int, str], index: int) -> str:
    """A key as text that is the same in every run. A parameter, or its id, goes by its name."""
    param_id = key if isinstance(key, int) else id(key)
    name = names.get(param_id)
    if name:
        return name
    if isinstance(key, (*_PLAIN, tuple)):
        return repr(key)
    return str(index)


def differences(actual: Inventory, expected: Inventory) -> Iterator[tuple[str, str]]:
    """Each path of `expected` that `actual` gets wrong, and how. Extra keys are allowed: a load may add defaults."""
    for path, item in expected.items():
        if path not in actual:
            yield path, "missing"
            continue
        how = _how_it_differs(actual[path], item)
        if how:
            yield path, how


def _how_it_differs(actual: Any, expected: Any) -> str:
    """Empty if it does not."""
    if isinstance(expected, _RandomState):
        if actual == expected:
            return ""
        return "this random generator is at another position"
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        if actual.dtype != expected.dtype:
            return f"{expected.dtype} became {actual.dtype}".replace("torch.", "")
    else:
        actual, expected = _number(actual), _number(expected)  # a load may turn a count into a tensor
        if isinstance(actual, Tensor) or isinstance(expected, Tensor):
            return f"{_kind(expected)} became {_kind(actual)}"
        if actual == expected:
            return ""
    difference = first_difference("", actual, expected)
    if difference is None:
        return ""
    return str(difference)


def _number(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return value


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return "a tensor"
    return f"{value!r:.40}"


def has_generator(found: Inventory) -> bool:
    """Whether it holds the state of a random generator."""
    return any(isinstance(item, _RandomState) for item in found.values())


def is_count(value: Any) -> bool:
    """Whether it is one whole number, as a step counter is."""
    number = _number(value)
    return isinstance(number, int) or (isinstance(number, float) and number.is_integer())


def summarise(actual: Inventory, expected: Inventory) -> dict[str, str]:
    """The differences, with one entry for the same piece of state of all parameters or groups."""
    summary: dict[str, str] = {}
    for path, how in differences(actual, expected):
        any_index = re.sub(r"\[[^'\"\]]+\]", "[*]", path)  # state[head.weight]['step'] becomes state[*]['step']
        summary.setdefault(any_index, how)
    return summary
