"""Registering a functional optimizer, and looking one up."""

import contextlib
import functools
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from conformance.clauses.ownership import owned
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope, call, sources
from conformance.compare import expect
from conformance.errors import Interruption

from ..cases import Registry, RegistryOp

STOCK_KEY = 2  # the index in `keys` of the class from torch.optim
# Each gives a key that was never registered, because a registry need offer no way to remove one. A subclass has its
# base's name and module, to mislead a registry that goes by those.
KEYS = {
    "class": "type('Custom', (), {})",
    "subclass-of-Adam": "type('Adam', (optim.Adam,), {'__module__': optim.Adam.__module__})",
    "subclass-of-SGD": "type('SGD', (optim.SGD,), {'__module__': optim.SGD.__module__})",
    "string": "f'Custom-{uuid4()}'",
    "number": "uuid4().int",
    "tuple": "('custom', uuid4())",
    "function": "lambda: None",
    "object": "object()",
    "falsy": "type('Falsy', (), {'__bool__': lambda self: False})()",
}
_EQUAL_KEYS = {"string": "''.join({})", "number": "int(str({}))", "tuple": "(*{},)"}
# These resemble the stock key, and must not be taken for it.
_NEAR_KEYS = ("keys[2].__name__", "partial(keys[2], maximize=True)", "keys[2]([zeros(1)])", "(keys[2],)")
VALUES = {
    "class": "type('Own', (Recorder,), {})",
    "function": "lambda *args, **kwargs: Recorder(*args, **kwargs)",
    "subclass": "type('Own', (Recorder, functional_optim_map[optim.SGD]), {})",
}
ARGUMENTS: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "": ((), {}),
    "both": ((0.5, None), {"eps": 0.0, "foreach": None, "own": False}),
    "failing": ((), {"fails": True}),
}


class _Recorder:
    """Stands in for a functional optimizer, and records the arguments that it was built with."""

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("fails"):
            raise _Refused("the class's own error")
        self.call = (list(params), args, kwargs)


class _Refused(Interruption, KeyError):
    """A constructor's own error. It is a KeyError, which a lookup might take for an unknown key."""


class RegistrySide(Scope):
    """Runs lines of source on the implementation's registry. The variable `keys` has two new keys, and a stock one."""

    def __init__(self, subject: Subject, case: Registry) -> None:
        self.case = case
        self.optim_map = subject.impl.functional_optim_map
        self.expected_map = dict(self.optim_map)
        self.instances: list[Any] = []  # what the lookups have built
        variables = {
            "functional_optim_map": self.optim_map,
            "register_functional_optim": subject.impl.register_functional_optim,
            "as_functional_optim": subject.impl.as_functional_optim,
            "optim": torch.optim,
            "zeros": torch.zeros,
            "uuid4": uuid.uuid4,
            "suppress": contextlib.suppress,
            "partial": functools.partial,
            "Recorder": _Recorder,
            "Refused": _Refused,
        }
        super().__init__(variables)
        self.run(f"keys = [{KEYS[case.kind]}, {KEYS[case.kind]}, optim.{case.algorithm}]")

    def key(self, index: int) -> Any:
        return self["keys"][index % 3]

    def key_source(self, index: int) -> str:
        """Where the kind of key allows it, this gives an equal key that is another object."""
        source = f"keys[{index % 3}]"
        if index % 3 != STOCK_KEY and self.case.kind in _EQUAL_KEYS:
            return _EQUAL_KEYS[self.case.kind].format(source)
        return source


@dataclass(frozen=True)
class Register(RegistryOp):
    """Register a value. Every key in the map must then hold the first value that was registered for it."""

    owner = "functional.register"
    key: int = owned("functional.register", 0)
    value: str = owned("functional.register", "class", by_value=True)
    again: bool = owned("functional.register", False)  # reuse the value of the last registration

    def run(self, side: RegistrySide) -> None:
        if not self.again or "value" not in side.names:
            side.run(f"value = {VALUES[self.value]}")
        side.run(f"register_functional_optim({side.key_source(self.key)}, value)")
        side.expected_map.setdefault(side.key(self.key), side["value"])
        for key, expected in side.expected_map.items():
            found = side.optim_map.get(key, "nothing")
            description = "a later registration" if found is side["value"] else found
            expect.interface(found is expected, f"functional_optim_map[{key!r}] holds {description}")


@dataclass(frozen=True)
class LookUp(RegistryOp):
    """`as_functional_optim` must build a new instance of the registered class, or refuse a key without one."""

    owner = "functional.lookup"
    key: int = owned("functional.lookup", 0)
    arguments: str = owned("functional.lookup", "", by_value=True)

    def run(self, side: RegistrySide) -> None:
        if side.key(self.key) not in side.expected_map:
            for source in (side.key_source(self.key), "optim.LBFGS", *_NEAR_KEYS):
                _expect_refusal_if_unregistered(side, source)
        elif self.key % 3 == STOCK_KEY:
            self._look_up_stock_key(side)
        else:
            self._look_up_new_key(side)

    def _look_up_stock_key(self, side: RegistrySide) -> None:
        key = side.key(self.key)
        registered = side.expected_map[key]
        built = side.read(f"as_functional_optim({side.key_source(self.key)}, lr=0.1)")
        expect.interface(not isinstance(registered, type) or isinstance(built, registered), f"{key} gave another class")

    def _look_up_new_key(self, side: RegistrySide) -> None:
        args, kwargs = ARGUMENTS[self.arguments]
        lookup = call("as_functional_optim", side.key_source(self.key), *map(repr, args), **sources(kwargs))
        if "fails" in kwargs:
            side.run(f"with suppress(Refused, ValueError): {lookup}")
            return
        built = side.read(lookup)
        expected_class = side.expected_map[side.key(self.key)]
        if not isinstance(expected_class, type):  # a function was registered
            expected_class = _Recorder
        expect.interface(type(built) is expected_class, f"it built a {type(built).__name__}, not the registered class")
        expect.same("(params, args, kwargs)", built.call, ([], args, {**kwargs, "_allow_empty_param_list": True}))
        expect.interface(all(built is not earlier for earlier in side.instances), "two calls gave the same instance")
        side.instances.append(built)


def _expect_refusal_if_unregistered(side: RegistrySide, key_source: str) -> None:
    if side.read(f"{key_source} not in functional_optim_map"):
        lookup = f"as_functional_optim({key_source}, lr=0.1)"
        expect.refusal("an unregistered key", lambda: side.run(lookup, "must be refused"), ValueError)
