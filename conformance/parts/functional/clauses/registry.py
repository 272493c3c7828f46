"""The registry: its map, registration and lookup."""

import contextlib
import functools
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from conformance.clauses.clause import clause
from conformance.clauses.ownership import owned
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope, call, sources
from conformance.compare import expect
from conformance.errors import Interruption

from ..cases import ALGORITHMS, WITH_STEP_PARAM, Registry, RegistryOp, Trajectory
from ..judge import play
from .core import busy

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
_EQUALS = {"string": "''.join({})", "number": "int(str({}))", "tuple": "(*{},)"}  # another object for the same key
# What stands for a stock key, and is not that key.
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
    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("fails"):
            raise _Refused("the class's own error")
        self.call = (list(params), args, kwargs)


class _Refused(Interruption, KeyError):
    pass


class _Registry(Scope):
    """`expected` is what the map must hold."""

    def __init__(self, subject: Subject, case: Registry) -> None:
        public = ("functional_optim_map", "register_functional_optim", "as_functional_optim")
        names = {"optim": torch.optim, "uuid4": uuid.uuid4, "Recorder": _Recorder, "suppress": contextlib.suppress}
        names |= {"partial": functools.partial, "zeros": torch.zeros}
        super().__init__(names | {name: getattr(subject.impl, name) for name in public} | {"Refused": _Refused})
        self.case, self.table, self.built = case, subject.impl.functional_optim_map, [None]
        self.expected = dict(self.table)
        self.run(f"keys = [{KEYS[case.kind]}, {KEYS[case.kind]}, optim.{case.algorithm}]")

    def key(self, index: int) -> tuple[Any, str]:
        return self["keys"][index % 3], _EQUALS.get(self.case.kind if index % 3 < 2 else "", "{}").format(
            f"keys[{index % 3}]"
        )


@dataclass(frozen=True)
class Register(RegistryOp):
    owner = "functional.register"
    key: int = owned("functional.register", 0)
    value: str = owned("functional.register", "class", by_value=True)
    again: bool = owned("functional.register", False)  # the value of the last registration

    def run(self, registry: _Registry) -> None:
        key, source = registry.key(self.key)
        if not self.again or "value" not in registry.names:
            registry.run(f"value = {VALUES[self.value]}")
        registry.run(f"register_functional_optim({source}, value)")
        registry.expected.setdefault(key, registry["value"])
        for known, value in registry.expected.items():
            found = registry.table.get(known, "nothing")
            holds = "a later registration" if found is registry["value"] else found
            expect.interface(found is value, f"functional_optim_map[{known!r}] holds {holds}")


@dataclass(frozen=True)
class LookUp(RegistryOp):
    owner = "functional.lookup"
    key: int = owned("functional.lookup", 0)
    arguments: str = owned("functional.lookup", "", by_value=True)

    def run(self, registry: _Registry) -> None:
        (key, source), (args, kwargs) = registry.key(self.key), ARGUMENTS[self.arguments]
        if key not in registry.expected:
            for unknown in (source, "optim.LBFGS", *_NEAR_KEYS):
                if registry.read(f"{unknown} not in functional_optim_map"):
                    lookup = f"as_functional_optim({unknown}, lr=0.1)"
                    expect.refusal("an unregistered key", lambda: registry.run(lookup, "must be refused"), ValueError)  # noqa: B023
            return
        registered = registry.expected[key]
        if self.key % 3 == 2:
            built = registry.read(f"as_functional_optim({source}, lr=0.1)")
            return expect.interface(
                not isinstance(registered, type) or isinstance(built, registered), f"{key} gave another class"
            )
        lookup = call("as_functional_optim", source, *map(repr, args), **sources(kwargs))
        if "fails" in kwargs:
            return registry.run(f"with suppress(Refused, ValueError): {lookup}")
        built = registry.read(lookup)
        wanted = registered if isinstance(registered, type) else _Recorder
        expect.interface(type(built) is wanted, f"it built a {type(built).__name__}, not the registered class")
        expect.same("(params, args, kwargs)", built.call, ([], args, {**kwargs, "_allow_empty_param_list": True}))
        expect.interface(all(built is not earlier for earlier in registry.built), "two calls gave the same instance")
        registry.built.append(built)


def _play(subject: Subject, case: Registry | Trajectory) -> None:
    if isinstance(case, Trajectory):
        return play(subject, case)
    registry = _Registry(subject, case)
    stock = registry["keys"][2]
    expect.interface(
        registry.read("keys[2] in functional_optim_map"), f"functional_optim_map lacks torch.optim.{case.algorithm}"
    )
    expect.interface(
        callable(before := registry.table[stock]), f"functional_optim_map holds {before!r} for {case.algorithm}"
    )
    try:
        for op in case.ops:
            op.run(registry)
    finally:  # the later cases need the registry as it was
        with contextlib.suppress(Exception):
            registry.table[stock] = before
            for key in registry["keys"][:2]:
                registry.table.pop(key, None)


@clause("functional.map", "core", *(Registry(algorithm=name) for name in ALGORITHMS))
def mapping(subject: Subject, case: Registry) -> None:
    """Maps SGD, Adam, AdamW, Adamax, Adagrad, Adadelta, RMSprop and Rprop."""
    _play(subject, case)


@clause(
    "functional.register",
    "core",
    *(Registry(kind=kind, ops=[Register(), Register(1, again=True), Register(), Register(2)]) for kind in KEYS),
)
def register(subject: Subject, case: Registry) -> None:
    """Any hashable key registers. The first registration wins."""
    _play(subject, case)


@clause(
    "functional.lookup",
    "core",
    *(
        Registry(kind=kind, ops=[LookUp(), Register(), *(LookUp(0, how) for how in ("", "both", "failing", "", ""))])
        for kind in KEYS
    ),
    *(Registry(algorithm=name, ops=[LookUp(2)]) for name in ALGORITHMS),
    *busy(*WITH_STEP_PARAM, looked_up=True),
)
def lookup(subject: Subject, case: Registry | Trajectory) -> None:
    """`as_functional_optim` builds the class with no parameters, the flag set and the caller's arguments. Refuses a key
    that is not itself registered (`ValueError`)."""
    _play(subject, case)
