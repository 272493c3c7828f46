"""The test that `torchcert certify` runs for each clause. `conformance.plugin` supplies its arguments."""

from collections.abc import Callable

from conformance.clause import Clause
from conformance.examiner import Examiner, Outcome
from properties.generation import generated_cases, leave_no_files


def test_clause(clause: Clause, examiner: Examiner, report: Callable[[Outcome], None]) -> None:
    leave_no_files()
    outcome = examiner.examine(clause, generated_cases(clause.id, examiner.settings))
    report(outcome)
    assert outcome.failure is None, outcome.failure
    assert not outcome.not_run, outcome.not_run
