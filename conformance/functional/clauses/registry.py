"""The registry: its map, registration and lookup."""

import contextlib
import uuid
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from ...clause import clause
from ...compare import expect
from ...subject import Subject
from ..cases import ALGORITHMS, Key, Trajectory


class _Falsy:
    def __bool__(self) -> bool:
        return False


def _subclass(base: type) -> Callable[[], Hashable]:
    """With its base's name and module, to mislead a registry that goes by those."""
    return lambda: type(base.__name__, (base,), {"__module__": base.__module__})


# Each call gives a key that was never registered, because a registry need offer no way to remove one.
_FRESH_KEYS: dict[str, Callable[[], Hashable]] = {
    "class": lambda: type("Custom", (), {}),
    "subclass-of-Adam": _subclass(torch.optim.Adam),
    "subclass-of-SGD": _subclass(torch.optim.SGD),
    "string": lambda: f"Custom-{uuid.uuid4()}",
    "number": lambda: uuid.uuid4().int,
    "tuple": lambda: ("custom", uuid.uuid4()),
    "function": lambda: lambda: None,
    "object": object,
    "falsy": _Falsy,
}


def _recorder() -> Any:
    class Recorder:
        def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
            self.call = (list(params), args, kwargs)

    return Recorder


@contextlib.contextmanager
def _fresh_key(subject: Subject, case: Key) -> Iterator[Any]:
    key = _FRESH_KEYS[case.kind]()
    try:
        yield key
    finally:
        with contextlib.suppress(Exception):
            del subject.impl.functional_optim_map[key]


@clause("functional.map", "core", *(Trajectory(algorithm=name) for name in ALGORITHMS))
def mapping(subject: Subject, case: Trajectory) -> None:
    """Maps SGD, Adam, AdamW, Adamax, Adagrad, Adadelta, RMSprop and Rprop."""
    key, table = getattr(torch.optim, case.algorithm), subject.impl.functional_optim_map
    expect.that(key in table, f"functional_optim_map lacks torch.optim.{case.algorithm}")
    expect.that(callable(table[key]), f"functional_optim_map holds {table[key]!r} for {case.algorithm}")


@clause("functional.register", "core", *(Key(kind=kind) for kind in _FRESH_KEYS))
def register(subject: Subject, case: Key) -> None:
    """Any hashable key registers. The first registration wins."""
    impl, first, second = subject.impl, _recorder(), _recorder()
    before = dict(impl.functional_optim_map)
    with _fresh_key(subject, case) as key, _fresh_key(subject, case) as other:
        for registered, value in ((key, first), (key, second), (other, first), (torch.optim.SGD, second)):
            impl.register_functional_optim(registered, value)
        after = dict(impl.functional_optim_map)
    if after.get(torch.optim.SGD) is second:  # the later clauses need the real one
        with contextlib.suppress(Exception):
            impl.functional_optim_map[torch.optim.SGD] = before[torch.optim.SGD]
    for known, value in {**before, key: first, other: first}.items():
        found = "nothing" if known not in after else "a later registration" if after[known] is second else after[known]
        expect.that(after.get(known) is value, f"functional_optim_map[{known!r}] holds {found}")


@clause("functional.lookup", "core", *(Key(kind=kind) for kind in _FRESH_KEYS))
def lookup(subject: Subject, case: Key) -> None:
    """`as_functional_optim` builds the class with no parameters, the flag set and the caller's arguments. Refuses a key
    that is not itself registered (`ValueError`)."""
    impl, recorder = subject.impl, _recorder()
    with _fresh_key(subject, case) as key:
        for unknown in (key, torch.optim.LBFGS, "Adam"):
            if unknown not in impl.functional_optim_map:
                expect.refusal(f"the unregistered key {unknown!r}", lambda: impl.as_functional_optim(unknown, lr=0.1))  # noqa: B023
        impl.register_functional_optim(key, recorder)
        calls: list[Any] = [((), {}), ((0.5, None), {"eps": 0.0, "foreach": None, "own": False}), ((), {}), ((), {})]
        built = [impl.as_functional_optim(key, *args, **kwargs) for args, kwargs in calls]
    for optimizer, (args, kwargs) in zip(built, calls, strict=True):
        expect.that(type(optimizer) is recorder, f"it built a {type(optimizer).__name__}, not the registered class")
        expect.same("(params, args, kwargs)", optimizer.call, ([], args, {**kwargs, "_allow_empty_param_list": True}))
    expect.that(built[-1] is not built[-2], "two calls gave the same instance")
    for name in ALGORITHMS:
        key = getattr(torch.optim, name)
        if isinstance(registered := impl.functional_optim_map.get(key), type):
            expect.that(isinstance(impl.as_functional_optim(key, lr=0.1), registered), f"{name} gave another class")
