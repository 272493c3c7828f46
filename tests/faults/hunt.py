"""Runs the profile `certify` on a faulty implementation, up to the first clause that fails."""

import contextlib
from functools import cache, partial

from conformance.parts import catalogue
from conformance.ranks import Worlds
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from properties.generation import generated_cases

from ..conftest import suite_launcher


@cache
def _generated(placement, clause_id):
    return list(generated_cases(clause_id, Settings(placement=placement)))


def first_failure(impl, clauses, timeout=None, generated=True, placement=Settings.placement):
    """The outcome of the first of `clauses` that fails, or None."""
    with contextlib.closing(Worlds(suite_launcher(), placement)) as worlds:
        generate = partial(_generated, placement) if generated else lambda id: ()
        runner = ClauseRunner(worlds, Settings(impl, timeout=timeout, placement=placement), generate)
        for clause in clauses:
            outcome = runner.run(clause, explain=False)
            if outcome.failure:
                return outcome
            if outcome.not_run:
                raise RuntimeError(f"{clause.id} could not run: {outcome.not_run}")
    return None


def blamed(impl, clause_id):
    """The clause that a run of the whole part would blame first, and its failure. That of the fault is tried first."""
    part = catalogue.select([catalogue.CLAUSES[clause_id].part])
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        generate = partial(_generated, Settings.placement)
        runner = ClauseRunner(worlds, Settings(impl), generate, others=[clause.id for clause in part])
        for clause in sorted(part, key=lambda clause: clause.id != clause_id):
            outcome = runner.run(clause, explain=False)
            if found := outcome.findings or outcome.passed_on:
                return found[0].owner or clause.id, found[0].failure
    return None, None
