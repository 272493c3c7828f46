"""The generated cases of each clause, and how much of what was due they covered."""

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
from .table import Table

_FACTORS = {"certify": 1, "deep": 20}  # of the cases beyond the cover
_STRENGTHS = {"certify": 2, "deep": 3}  # how many features meet in all of their values
_PARTS = {"named_optimizer": named, "functional": functional, "replicate": replicate, "trainer": trainer}


def generated_cases(clause_id: str, settings: Settings) -> Iterator[Case]:
    """They depend on the clause, the chosen clauses, profile, seed, world sizes and kind of device alone."""
    for table in tables(clause_id, settings):
        cover, design, factor = Cover(table, clause_id, settings.seed), table.design, _FACTORS[settings.profile]
        yield from cover.cases()
        for anchor in design.anchors.get(clause_id, ()) if table.strength == 2 else ():
            yield from cover.again_with(anchor)
        further = design.further.get(clause_id, 0) * factor
        yield from filter(None, (cover.at_random(2 * design.density) for _ in range(further)))
        yield from explored(cover, design.explored * factor)


def missing(clause_id: str, settings: Settings, cases: Iterable[tuple[Case, frozenset[str]]]) -> tuple[list[str], int]:
    """The combinations that are in none of the cases, and how many were due. Each case comes with what it missed."""
    lacking: list[str] = []
    due, finished = 0, list(cases)
    for table in tables(clause_id, settings):
        left = table.due(clause_id)
        due += len(left)
        for found in (table.bits(case, missed) for case, missed in finished if table.design.holds(case)):
            left = [one for one in left if one.bits & found != one.bits]
        lacking += map(table.describe, left)
    return lacking, due


def tables(clause_id: str, settings: Settings) -> list[Table]:
    """Those in which the clause owns a feature."""
    part = catalogue.CLAUSES[clause_id].part
    found = _tables(part, settings) if settings.profile in _STRENGTHS else []
    return [table for table in found if any(one.owner == clause_id for one in table.features) and table.due(clause_id)]


@lru_cache(maxsize=4)
def _tables(part: str, settings: Settings) -> list[Table]:
    chosen = [clause.id for clause in catalogue.select([part], settings.level, settings.only)]
    return [Table(design, chosen, _STRENGTHS[settings.profile]) for design in _PARTS[part].designs(settings)]


def isolate_hypothesis() -> None:
    """For a process of our own. Hypothesis would keep caches in the user's folder."""
    configuration.set_hypothesis_home_dir(os.devnull)
