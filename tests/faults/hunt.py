"""Runs the profile `certify` on a faulty implementation, up to the first clause that fails."""

import contextlib
from functools import cache

from conformance.ranks import Worlds
from conformance.ranks.world import shared_launcher
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from properties.generation import generated_cases


@cache
def _generated(clause_id):
    return list(generated_cases(clause_id, Settings()))


def first_failure(impl, clauses, timeout=None, generated=True):
    """The outcome of the first of `clauses` that fails, or None."""
    with contextlib.closing(Worlds(shared_launcher())) as worlds:
        runner = ClauseRunner(worlds, Settings(impl, timeout=timeout), _generated if generated else lambda id: ())
        for clause in clauses:
            outcome = runner.run(clause, explain=False)
            if outcome.failure:
                return outcome
            if outcome.not_run:
                raise RuntimeError(f"{clause.id} could not run: {outcome.not_run}")
    return None
