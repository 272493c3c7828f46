"""Carries to workers what the caller has replaced in its own modules, as `monkeypatch.setattr` does.

A worker imports those modules anew, and would otherwise check other code than the caller sees. Sending a module by
value would not do: `RANK = os.environ.get("RANK")` must be the worker's. So the caller's functions, classes and
literals are compared with a fresh import's. One that differs was replaced, unless two fresh imports differ in it too.
"""

import dis
import importlib
import os
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial, reduce
from types import BuiltinFunctionType, FunctionType
from typing import Any

from conformance.errors import UsageError
from conformance.loading.locations import OWN_PACKAGES, ROOT

from . import fork_server, sending
from .world import run_on_ranks

Place = tuple[str, ...]  # a module's name, and a path of attributes
Outline = dict[Place, str]  # of modules: a text for each function, class and literal, which is equal if they are
Patch = tuple[Place, bytes]

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_EMPTY = ("list()", "set()", "dict()")  # there to be filled, as a cache or a registry is: the worker fills its own
_OTHER = "another object"
_MOST_ITEMS, _MOST_DEPTH = 10_000, 12
_FIRST_ENVIRONMENT = dict(os.environ)


def outline_of_own_modules() -> Outline:
    """In a worker: of the modules imported so far that are not Python's, not installed, and not ours."""
    python = os.path.dirname(os.__file__)
    names = []
    for name in list(sys.modules)[fork_server.preloaded :]:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or "-packages/" in file or file.startswith(python):
            continue
        if not any(file.startswith(f"{ROOT / package}/") for package in OWN_PACKAGES):
            names.append(name)
    return _outline(names)


def find(fresh: Outline) -> list[Patch]:
    """In the caller: the values that it has replaced, pickled. `fresh` is a worker's outline of the same modules."""
    names = tuple(dict.fromkeys(place[0] for place in fresh))
    values = dict(_members_of_modules(names))
    own_state = _own_state(values)
    changed = []
    for place, value in values.items():
        if place not in own_state and _differs(place, value, fresh):
            changed.append(place)
    if not changed:
        return []
    control = _control(names, cache_key=tuple(map(fresh.get, changed)))
    patches = []
    for place in changed:
        if control.get(place) != fresh.get(place):
            continue  # it depends on the process, its rank or its environment
        try:
            patches.append((place, sending.pickled(values[place])))
        except UsageError:
            name = ".".join(place)
            warnings.warn(f"{name} was changed and cannot be pickled, so the check uses its first value", stacklevel=2)
    return patches


def apply(patches: list[Patch]) -> None:
    for (module, *owners, name), value in patches:
        setattr(reduce(getattr, owners, sys.modules[module]), name, pickle.loads(value))


def _differs(place: Place, value: Any, fresh: Outline) -> bool:
    if place not in fresh:  # a method that was inherited until now
        return len(place) > 2 and place[:-1] in fresh and hasattr(value, "__code__")
    return fresh[place] not in _EMPTY and _text(value) != fresh[place]


def _own_state(values: dict[Place, Any]) -> set[Place]:
    """The private globals that a module's own functions rebind, such as a flag `_initialized`. Those are no patches."""
    found: set[Place] = set()
    for place, value in values.items():
        if type(value) is not FunctionType:
            continue
        for instruction in dis.get_instructions(value):
            if instruction.opname == "STORE_GLOBAL" and instruction.argval.startswith("_"):
                found.add((place[0], instruction.argval))
    return found


@lru_cache(maxsize=8)
def _control(names: tuple[str, ...], cache_key: object) -> Outline:
    """The outline in a worker with another hash seed, and with the environment that the caller had at first."""
    task = partial(_outline_after_import, names, _FIRST_ENVIRONMENT)
    return run_on_ranks(task, 1, restarted=True)[0]


def _outline_after_import(names: Iterable[str], environment: dict[str, str]) -> Outline:
    os.environ.clear()
    os.environ.update(environment)
    for name in names:
        importlib.import_module(name)
    return _outline(names)


def _outline(names: Iterable[str]) -> Outline:
    return {place: _text(value) for place, value in _members_of_modules(names)}


def _members_of_modules(names: Iterable[str]) -> Iterator[tuple[Place, Any]]:
    for name in names:
        if name in sys.modules:
            yield from _members(sys.modules[name], (name,))


def _members(owner: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """With those of the classes that are defined there."""
    for name, value in list(vars(owner).items()):
        if name.startswith("__") and not hasattr(type(value), "__get__"):
            continue  # Python's own bookkeeping, but not a special method
        yield (*place, name), value
        if isinstance(value, type) and (value.__module__, *value.__qualname__.split(".")) == (*place, name):
            yield from _members(value, (*place, name))


def _text(value: Any, depth: int = 0) -> str:
    """A text that is equal in two processes if the value is. `_OTHER` for what cannot be compared that way."""
    kind = type(value)
    if kind is int:
        return hex(value)  # Python refuses the decimal digits of a huge number
    if kind in _SCALARS:
        return repr(value)
    if kind in (list, tuple, set, frozenset, dict):
        return _container_text(value, depth)
    if kind is property:
        return _text(value.fget, depth + 1)
    if kind in (staticmethod, classmethod):
        return _text(value.__func__, depth + 1)
    if kind is FunctionType:
        return f"{value.__module__}.{value.__qualname__}, {value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    if isinstance(value, type | BuiltinFunctionType) or _is_decorated(value):
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    return _OTHER


def _container_text(container: Any, depth: int) -> str:
    if len(container) > _MOST_ITEMS or depth > _MOST_DEPTH:  # data, or a list that holds itself
        return _OTHER
    kind = type(container)
    if kind is dict:
        container = container.items()
    texts = [_text(item, depth + 1) for item in container]
    if _OTHER in texts:
        return _OTHER
    if kind in (set, frozenset):
        texts.sort()
    return f"{kind.__name__}({', '.join(texts)})"


def _is_decorated(value: Any) -> bool:
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
