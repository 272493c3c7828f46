"""Turns the cases of a clause into trials, by giving each its world sizes."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from conformance.clauses.case import Case
from conformance.clauses.clause import Clause
from conformance.verdict.outcome import Outcome, Trial

from .settings import Settings

_BATCH = 256  # generated cases are sorted by world size in batches, since a new process group takes time


def trials(
    clause: Clause, generate: Callable[[str], Iterable[Case]], settings: Settings, outcome: Outcome
) -> Iterator[tuple[Trial, bool]]:
    """The pinned trials and then the generated ones, each with whether it is pinned.

    A case that fits no world size is counted in `outcome.left_out`.
    """
    for trial in pinned_trials(clause, settings, outcome):
        yield trial, True
    numbered = enumerate(generate(clause.id))
    while True:
        batch = list(itertools.islice(numbered, _BATCH))
        if not batch:
            return
        for trial in _with_world_sizes(clause, batch, settings, outcome, at_all_sizes=False):
            yield trial, False


def pinned_trials(clause: Clause, settings: Settings, outcome: Outcome) -> list[Trial]:
    """A pinned case runs at every world size that it fits, except in the profile `quick`."""
    cases = [case for case in clause.pinned if case.suits(settings.placement.device)]
    return _with_world_sizes(clause, enumerate(cases), settings, outcome, at_all_sizes=settings.profile != "quick")


def _with_world_sizes(
    clause: Clause, numbered: Iterable[tuple[int, Case]], settings: Settings, outcome: Outcome, at_all_sizes: bool
) -> list[Trial]:
    found = []
    for number, case in numbered:
        sizes = [1]
        if clause.on_ranks or case.on_ranks:
            sizes = settings.sizes_for(case)
        if not sizes:
            outcome.left_out += 1
            continue
        if not at_all_sizes:
            rotation = [sizes[0], sizes[0], *sizes]  # the first size is the cheapest, and gets three turns
            sizes = [rotation[number % len(rotation)]]
        for size in sizes:
            found.append(Trial(case, size))
    return sorted(found, key=lambda trial: trial.world_size)
