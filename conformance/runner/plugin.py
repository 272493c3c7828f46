"""The pytest plugin of one job. It supplies the clauses and the runner, and passes each outcome on."""

from collections.abc import Callable, Sequence

import pytest

from conformance.clauses.clause import Clause
from conformance.verdict.outcome import Outcome

from .clause_runner import ClauseRunner


class JobPlugin:
    """`claim` gives the index of the next clause that no job has taken."""

    def __init__(
        self, clauses: Sequence[Clause], runner: ClauseRunner, claim: Callable[[], int], send: Callable[[Outcome], None]
    ) -> None:
        self._clauses, self._runner, self._claim, self._send = clauses, runner, claim, send
        self._reported: set[str] = set()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("clause", self._clauses, ids=[clause.id for clause in self._clauses])

    @pytest.fixture
    def runner(self) -> ClauseRunner:
        return self._runner

    @pytest.fixture
    def report(self) -> Callable[[Outcome], None]:
        return self._report

    def _report(self, outcome: Outcome) -> None:
        if outcome.id not in self._reported:
            self._reported.add(outcome.id)
            self._send(outcome)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        while True:
            index = self._claim()
            if index >= len(self._clauses):
                return True
            session.config.hook.pytest_runtest_protocol(item=session.items[index], nextitem=None)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            for clause in self._clauses:
                self._report(Outcome(clause.id, not_run=f"an internal error in torchcert:\n{report.longreprtext}"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:  # if it was the implementation's fault, the test has reported it already
            id = report.nodeid.partition("[")[2].removesuffix("]")
            self._report(Outcome(id, not_run=f"an internal error in torchcert:\n{report.longreprtext}"))
