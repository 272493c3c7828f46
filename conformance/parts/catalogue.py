"""All the clauses, and the selection of some."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from conformance.clauses.clause import REGISTERED, Clause
from conformance.errors import UsageError
from conformance.loading import locations
from conformance.loading.implementation import CLAUSE_PREFIXES, PARTS


def _register() -> None:
    """Import each part's clauses. The process may be a user's, with another `reference` or with warnings as errors."""
    locations.use_own("reference")
    with warnings.catch_warnings(action="ignore"):
        for package in CLAUSE_PREFIXES:
            importlib.import_module(f"conformance.parts.{package}.clauses")


_register()

# By part, then core before strict, and then in the order in which they are defined.
_IN_ORDER = sorted(REGISTERED.values(), key=lambda clause: (list(PARTS).index(clause.part), clause.level))
CLAUSES: dict[str, Clause] = {clause.id: clause for clause in _IN_ORDER}
_POSITIONS = {id: position for position, id in enumerate(CLAUSES)}


def strictness(id: str) -> int:
    """The position of a clause in `CLAUSES`. A clause may use the features of those that come before it."""
    return _POSITIONS[id]


def find(id: str) -> Clause:
    if id not in CLAUSES:
        (nearest,) = difflib.get_close_matches(id, CLAUSES, n=1, cutoff=0)
        raise UsageError(f"there is no clause {id!r}: the nearest is {nearest!r}")
    return CLAUSES[id]


def select(parts: Iterable[str] = PARTS, level: str = "strict", only: Iterable[str] = ()) -> list[Clause]:
    """The clauses of these parts, up to this level, that match any of the globs."""
    globs = list(only) or ["*"]
    selected = []
    for clause in CLAUSES.values():
        matches = any(fnmatchcase(clause.id, glob) for glob in globs)
        if matches and clause.part in parts and clause.level in ("core", level):
            selected.append(clause)
    return selected
