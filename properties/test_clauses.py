"""The test that `torchcert certify` runs for each clause. `conformance.runner.plugin` supplies its arguments."""

from collections.abc import Callable
from functools import partial

from conformance.clauses.clause import Clause
from conformance.runner.clause_runner import ClauseRunner
from conformance.verdict.outcome import Outcome
from properties.generation import generated_cases, isolate_hypothesis, missing


def test_clause(clause: Clause, runner: ClauseRunner, report: Callable[[Outcome], None]) -> None:
    isolate_hypothesis()
    runner.generate = partial(generated_cases, settings=runner.settings)
    outcome = runner.run(clause)
    lacking, due = missing(clause.id, runner.settings, runner.compared)
    outcome.combinations = (due - len(lacking), due)
    report(outcome)
    assert outcome.failure is None, outcome.failure
    assert not outcome.not_run, outcome.not_run
