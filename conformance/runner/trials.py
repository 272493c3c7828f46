"""The cases of a clause, each at its world size."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from conformance.clauses.case import Case
from conformance.clauses.clause import Clause
from conformance.verdict.outcome import Outcome, Trial

from .settings import Settings

_BATCH = 256  # generated cases are sorted by world size in batches, since a new process group takes time


def trials(
    clause: Clause, generated: Callable[[str], Iterable[Case]], settings: Settings, outcome: Outcome
) -> Iterator[tuple[Trial, bool]]:
    """Each with whether it is pinned. Those that fit no world size are counted in `outcome`.

    Cases take turns at the world sizes, three for the first. Outside `quick`, a pinned one runs at all of them.
    """

    def sizes(case: Case) -> list[int]:
        found = settings.sizes_for(case) if clause.on_ranks or case.on_ranks else [1]
        outcome.left_out += not found
        return found

    def spread(numbered: Iterable[tuple[int, Case]], at_all_sizes: bool) -> list[Trial]:
        found = []
        for number, case in numbered:
            fit = sizes(case)
            turns = [0, 0, *range(len(fit))]
            found += [
                Trial(case, size) for at, size in enumerate(fit) if at_all_sizes or at == turns[number % len(turns)]
            ]
        return sorted(found, key=lambda trial: trial.world_size)

    pinned = [case for case in clause.pinned if case.suits(settings.placement.device)]
    yield from ((trial, True) for trial in spread(enumerate(pinned), settings.profile != "quick"))
    numbered = enumerate(generated(clause.id))
    while batch := list(itertools.islice(numbered, _BATCH)):
        yield from ((trial, False) for trial in spread(batch, at_all_sizes=False))
