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
    """Register a check `(subject, case)`. Its docstring is the requirement.

    Where a case has several stages, the check runs for each until it returns None.
    """

    def register(check: Check) -> Check:
        assert id not in REGISTERED, f"{id} is defined twice"
        requirement = " ".join((inspect.getdoc(check) or "").split())
        REGISTERED[id] = Clause(id, level, requirement, pinned, on_ranks or id.startswith(_ON_RANKS), check)
        return check

    return register
