"""The generated cases of each clause, and how many of its combinations of features they cover.

A part's file declares a `Design`. A `Table` lists the combinations that each clause has to cover, a `Cover` builds
cases until they all occur, and `exploring.py` adds longer ones.
"""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache

from hypothesis import configuration

from conformance.clauses.case import Case
from conformance.parts import catalogue
from conformance.runner.settings import Settings

from . import functional, named, replicate, trainer
from .covering import Cover
from .exploring import explored
from .table import Table, uncovered

_FACTORS = {"certify": 1, "deep": 20}  # multiplies the number of cases beyond those that coverage needs
_STRENGTHS = {"certify": 2, "deep": 3}  # cover all pairs of values, or all triples
_PARTS = {"named_optimizer": named, "functional": functional, "replicate": replicate, "trainer": trainer}


def generated_cases(clause_id: str, settings: Settings) -> Iterator[Case]:
    """A clause's generated cases. They depend only on the chosen clauses, profile, seed, world sizes and device."""
    for table in tables(clause_id, settings):
        design = table.design
        factor = _FACTORS[settings.profile]
        cover = Cover(table, clause_id, settings.seed)
        yield from cover.cases()
        if table.strength == 2:  # covering all triples includes these
            for anchor in design.anchors.get(clause_id, ()):
                yield from cover.again_with(anchor)
        for _ in range(design.further.get(clause_id, 0) * factor):
            case = cover.at_random(2 * design.density)
            if case is not None:
                yield case
        yield from explored(cover, design.explored * factor)


def missing(clause_id: str, settings: Settings, cases: Iterable[tuple[Case, frozenset[str]]]) -> tuple[list[str], int]:
    """Describe the combinations that none of the cases covers, and count all that the clause has to cover.

    Each case comes with the clauses whose features it did not get to exercise. Those features do not count.
    """
    finished = list(cases)
    descriptions: list[str] = []
    total = 0
    for table in tables(clause_id, settings):
        left = table.due(clause_id)
        total += len(left)
        for case, missed in finished:
            if table.design.holds(case):
                left = uncovered(left, table.bits(case, missed))
        descriptions += map(table.describe, left)
    return descriptions, total


def tables(clause_id: str, settings: Settings) -> list[Table]:
    """The tables in which the clause owns a feature and has something to cover. The profile `quick` has none."""
    if settings.profile not in _STRENGTHS:
        return []
    found = []
    for table in _tables(catalogue.CLAUSES[clause_id].part, settings):
        if any(feature.owner == clause_id for feature in table.features) and table.due(clause_id):
            found.append(table)
    return found


@lru_cache(maxsize=4)
def _tables(part: str, settings: Settings) -> list[Table]:
    chosen = [clause.id for clause in catalogue.select([part], settings.level, settings.only)]
    return [Table(design, chosen, _STRENGTHS[settings.profile]) for design in _PARTS[part].designs(settings)]


def isolate_hypothesis() -> None:
    """Keep Hypothesis from writing caches into the user's folder. Not for a user's process, as it is global."""
    configuration.set_hypothesis_home_dir(os.devnull)
