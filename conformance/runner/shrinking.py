"""Makes a failing trial as small as time allows."""

import itertools
import time
from collections.abc import Callable

from conformance.clauses import ownership
from conformance.clauses.case import simpler
from conformance.verdict.outcome import Trial


def shrink(trial: Trial, still_fails: Callable[[Trial], bool], seconds: float) -> Trial:
    """Greedy. After a cut it goes on from the same place, and it starts over until nothing can be cut."""
    deadline, tried = time.monotonic() + seconds, set()
    place, progressed, owners = 0, False, ownership.owners(trial.case)
    while time.monotonic() < deadline:
        smaller = (Trial(trial.case.on(size), size) for size in range(trial.case.least_ranks, trial.world_size))
        fewer = [one for one in smaller if one.case.fits(one.world_size)]
        cases = (case.effective() for case in simpler(trial.case))
        variants = (Trial(case, trial.world_size) for case in cases if case.fits(trial.world_size))
        candidate = next(itertools.islice(itertools.chain(fewer, variants), place, None), None)
        if candidate is None and not progressed:
            break
        if candidate is None:
            place, progressed = 0, False
        elif (
            candidate != trial
            and repr(candidate) not in tried
            and ownership.owners(candidate.case) <= owners  # a cut must not turn it into a case of another clause
            and still_fails(candidate)
        ):
            trial, progressed = candidate, True
        else:
            tried.add(repr(candidate))
            place += 1
    return trial
