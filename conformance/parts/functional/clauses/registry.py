"""The registry: its map, registration and lookup."""

import contextlib

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject
from conformance.compare import expect

from ..cases import ALGORITHMS, WITH_STEP_PARAM, Registry, Trajectory
from ..judge import run_and_compare
from ..operations import LookUp, Register
from ..operations.registry import KEYS, STOCK_KEY, RegistrySide
from .core import with_all_options

_LOOKUPS = [LookUp(), LookUp(arguments="both"), LookUp(arguments="failing"), LookUp(), LookUp()]


def _run_on_registry(subject: Subject, case: Registry | Trajectory) -> None:
    """The map must have the case's algorithm. Then the operations run, and the map is restored for later cases."""
    if isinstance(case, Trajectory):
        run_and_compare(subject, case)
        return
    side = RegistrySide(subject, case)
    is_mapped = side.read(f"keys[{STOCK_KEY}] in functional_optim_map")
    expect.interface(is_mapped, f"functional_optim_map lacks torch.optim.{case.algorithm}")
    stock_class = side.optim_map[side.key(STOCK_KEY)]
    expect.interface(callable(stock_class), f"functional_optim_map holds {stock_class!r} for {case.algorithm}")
    try:
        for op in case.ops:
            op.run(side)
    finally:
        with contextlib.suppress(Exception):  # the map need not be writable
            side.optim_map[side.key(STOCK_KEY)] = stock_class
            for key in side["keys"][:STOCK_KEY]:
                side.optim_map.pop(key, None)


@clause("functional.map", "core", *(Registry(algorithm=name) for name in ALGORITHMS))
def mapping(subject: Subject, case: Registry) -> None:
    """Maps SGD, Adam, AdamW, Adamax, Adagrad, Adadelta, RMSprop and Rprop."""
    _run_on_registry(subject, case)


@clause(
    "functional.register",
    "core",
    *(Registry(kind=kind, ops=[Register(), Register(1, again=True), Register(), Register(STOCK_KEY)]) for kind in KEYS),
)
def register(subject: Subject, case: Registry) -> None:
    """Any hashable key registers. The first registration wins."""
    _run_on_registry(subject, case)


@clause(
    "functional.lookup",
    "core",
    *(Registry(kind=kind, ops=[LookUp(), Register(), *_LOOKUPS]) for kind in KEYS),
    *(Registry(algorithm=name, ops=[LookUp(STOCK_KEY)]) for name in ALGORITHMS),
    *with_all_options(*WITH_STEP_PARAM, looked_up=True),
)
def lookup(subject: Subject, case: Registry | Trajectory) -> None:
    """`as_functional_optim` builds the class with no parameters, the flag set and the caller's arguments. Refuses a key
    that is not itself registered (`ValueError`)."""
    _run_on_registry(subject, case)
