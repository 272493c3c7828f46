"""A clause is written once: its id, level, requirement, pinned cases and check."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from conformance.loading.implementation import CLAUSE_PREFIXES

from .case import Case

Level = Literal["core", "strict"]
Check = TypeVar("Check", bound=Callable[[Any, Any], Any])


@dataclass(frozen=True)
class Clause:
    id: str
    level: Level
    requirement: str
    pinned: Sequence[Case]
    on_ranks: bool
    check: Callable[[Any, Any], Any]

    @property
    def part(self) -> str:
        return CLAUSE_PREFIXES[self.id.partition(".")[0]]


_ON_RANKS = ("replicate.", "trainer.")
REGISTERED: dict[str, Clause] = {}


def clause(id: str, level: Level, *pinned: Case, on_ranks: bool = False) -> Callable[[Check], Check]:
    """Register the decorated function, `check(subject, case)`, as a clause. Its docstring is the requirement.

    The check runs on every rank, and fails by raising. It must compare something, as the functions of
    `compare/expect.py` do, or the case does not count. If a case has several stages, the check runs for each, and gets
    what it returned on rank 0 as `subject.earlier`. Returning None ends the case.

    Args:
        id: As `"named.load.stateless"`. Its first word names the part.
        level: `"core"` or `"strict"`.
        *pinned: The cases that always run. Generated ones come from the part's file in `properties/`.
        on_ranks: Whether it needs several ranks. The clauses of `replicate` and `trainer` always do.
    """

    def register(check: Check) -> Check:
        assert id not in REGISTERED, f"{id} is defined twice"
        requirement = " ".join((inspect.getdoc(check) or "").split())
        REGISTERED[id] = Clause(id, level, requirement, pinned, on_ranks or id.startswith(_ON_RANKS), check)
        return check

    return register
