"""Makes a failing trial as small as time allows."""

import itertools
import time
from collections.abc import Callable, Iterator

from conformance.clauses import ownership
from conformance.clauses.case import simpler
from conformance.verdict.outcome import Trial


def shrink(trial: Trial, still_fails: Callable[[Trial], bool], seconds: float) -> Trial:
    """Take each smaller variant that still fails, until a whole pass over the variants finds none.

    After a success the pass goes on at the same position among the new trial's variants, since the cuts before
    that position have just been tried.
    """
    deadline = time.monotonic() + seconds
    owners = ownership.owners(trial.case)
    rejected: set[str] = set()
    position = 0
    shrank_in_this_pass = False
    while time.monotonic() < deadline:
        candidate = next(itertools.islice(_smaller_trials(trial), position, None), None)
        if candidate is None:
            if not shrank_in_this_pass:
                break
            position = 0
            shrank_in_this_pass = False
        elif (
            candidate != trial
            and repr(candidate) not in rejected
            and ownership.owners(candidate.case) <= owners  # a cut must not turn it into a case of another clause
            and still_fails(candidate)
        ):
            trial = candidate
            shrank_in_this_pass = True
        else:
            rejected.add(repr(candidate))
            position += 1
    return trial


def _smaller_trials(trial: Trial) -> Iterator[Trial]:
    """The same case on fewer ranks, and then simpler cases on the same ranks."""
    for world_size in range(trial.case.least_ranks, trial.world_size):
        case = trial.case.on(world_size)
        if case.fits(world_size):
            yield Trial(case, world_size)
    for variant in simpler(trial.case):
        case = variant.effective()
        if case.fits(trial.world_size):
            yield Trial(case, trial.world_size)
