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
    """This may be a user's process, with a `reference` of their own, and with torch's warnings turned into errors."""
    locations.use_own("reference")
    with warnings.catch_warnings(action="ignore"):
        for package in CLAUSE_PREFIXES:
            importlib.import_module(f"conformance.parts.{package}.clauses")


_register()

CLAUSES: dict[str, Clause] = {
    clause.id: clause
    for clause in sorted(REGISTERED.values(), key=lambda clause: (list(PARTS).index(clause.part), clause.level))
}


_PLACES = {id: place for place, id in enumerate(CLAUSES)}


def strictness(id: str) -> int:
    """Within a part: core before strict, and otherwise as they are written."""
    return _PLACES[id]


def find(id: str) -> Clause:
    if id not in CLAUSES:
        (nearest,) = difflib.get_close_matches(id, CLAUSES, n=1, cutoff=0)
        raise UsageError(f"there is no clause {id!r}: the nearest is {nearest!r}")
    return CLAUSES[id]


def select(parts: Iterable[str] = PARTS, level: str = "strict", only: Iterable[str] = ()) -> list[Clause]:
    """The clauses of these parts, up to this level, that match any of the globs."""
    return [
        clause
        for clause in CLAUSES.values()
        if clause.part in parts
        and clause.level in ("core", level)
        and any(fnmatchcase(clause.id, glob) for glob in only or ["*"])
    ]
