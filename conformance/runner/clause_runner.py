"""Runs all cases of one clause on an implementation.

For each trial, the pinned ones first (`trials.py`):

1. Run it (`trial_runner.py`), and if it fails, decide which clause that counts against (`blame.py`).
2. Count it in the clause's `Outcome`. Failures of one cause make one `Finding`.
3. After a failure go on, to find other causes, as far as `failure_budget.py` allows. A hang ends the clause.

Then each finding is shrunk, and confirmed in fresh processes (`explaining.py`).
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from conformance.clauses import ownership
from conformance.clauses.case import Case, to_data
from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, Failure, Inapplicable, UsageError
from conformance.ranks import Worlds
from conformance.verdict.outcome import Finding, Outcome, PassedCase, Trial

from .blame import Blame, FeatureSet, OtherClauseFailure
from .explaining import explain_findings
from .failure_budget import FailureBudget
from .settings import USUAL_TIMEOUT, Settings
from .trial_runner import TrialRunner
from .trials import pinned_trials, trials


class ClauseRunner(TrialRunner):
    """Runs clauses one after another, on workers that it reuses.

    Args:
        worlds: The workers.
        settings: What the run was asked to do.
        generate: Gives the generated cases for a clause id. By default there are none.
        others: The ids of the clauses in this run. A failure can be passed on only to one of these.
    """

    def __init__(
        self,
        worlds: Worlds,
        settings: Settings,
        generate: Callable[[str], Iterable[Case]] = lambda id: (),
        others: Collection[str] = (),
    ) -> None:
        super().__init__(worlds, settings)
        self.generate = generate
        # The last clause's cases that compared something, each with its `PassedCase.missed`. Coverage counts these.
        self.compared: list[tuple[Case, frozenset[str]]] = []
        self._clauses_in_run = others
        self._blame = Blame(self.try_variant, self._pinned_trials, self._all_trials)

    def run(self, clause: Clause, explain: bool = True) -> Outcome:
        """Run the clause's cases. With `explain=False`, stop at the first failure, and do not shrink it."""
        start = time.monotonic()
        outcome = Outcome(clause.id)
        findings: list[Finding] = []  # filled in place, so that those before an exception are kept
        self.compared = []
        try:
            self._run_trials(clause, outcome, findings, stop_at_failure=not explain)
            if explain:
                explain_findings(self, clause, findings)
        except CannotRun as error:
            if not findings:
                outcome.not_run = str(error)
        except UsageError as error:
            findings.clear()
            outcome.usage_error = f"cannot use the implementation {self.settings.impl}: {error}"
            outcome.not_run = outcome.usage_error
        outcome.passed_on = [finding for finding in findings if finding.owner]
        outcome.set_findings(_own(findings))
        outcome.sources = self.sources
        if findings:
            self.worlds.close()  # what a failure left behind in the workers must not fail the next clause
        outcome.seconds = round(time.monotonic() - start, 3)
        return outcome

    def judge_with_blame(self, clause: Clause, trial: Trial) -> Failure | PassedCase:
        """Judge a single trial, without the borrowed features that turn out to be broken."""
        _, result = self._blame.run(self.judge, clause, trial, [])
        if isinstance(result, OtherClauseFailure):
            return result.failure
        return result

    def _run_trials(self, clause: Clause, outcome: Outcome, findings: list[Finding], stop_at_failure: bool) -> None:
        """Count each trial in `outcome`, and add to `findings` one for each cause of failure."""
        self._blame.start_clause()
        broken: list[FeatureSet] = []
        last_passed: list[Trial] = []  # at most one; a failure may depend on what it left in the workers
        budget = FailureBudget()
        digest = hashlib.sha256()

        pending = trials(clause, self.generate, self.settings, outcome)
        for trial, is_pinned in pending:
            if _own(findings) and not budget.admits_next_case():
                outcome.not_tried += 1
                continue

            judge = self.judge
            if findings and not self.settings.timeout:
                # The run has failed by now, so idle ranks may count as hung without the full wait.
                judge = partial(self.judge, timeout=USUAL_TIMEOUT)
            self._blame.failed_variants = 0
            try:
                trial, result = self._blame.run(judge, clause, trial, broken)
                while isinstance(result, OtherClauseFailure) and result.owner in self._clauses_in_run:
                    # Pass the failure on, and run the trial again without what caused it.
                    _add_finding(findings, Finding(result.failure, [result.trial], owner=result.owner))
                    broken.append(ownership.features(result.trial.case))
                    trial, result = self._blame.run(judge, clause, trial, broken)
            except Inapplicable as error:
                outcome.rejection = f"{error}, for the case {to_data(trial.case)}"
                if is_pinned and not findings:
                    raise CannotRun(f"the judge could not run a pinned case: {outcome.rejection}") from None
                outcome.inapplicable += 1
                continue
            except CannotRun:
                if not findings:
                    raise
                outcome.not_tried += 1 + len(list(pending))
                return
            if isinstance(result, OtherClauseFailure):
                result = result.failure  # its owner is not in this run, so this clause reports it

            digest.update(ascii(trial).encode())
            outcome.digest = digest.hexdigest()[:16]
            outcome.count(trial, result)
            if isinstance(result, PassedCase):
                last_passed = [trial]
                if result.compared:
                    self.compared.append((trial.case, result.missed))
                continue

            is_new_cause = _add_finding(findings, Finding(result, [*last_passed, trial]))
            if stop_at_failure:
                return
            if result.kind == "hang":
                outcome.not_tried += len(list(pending))
                return
            if is_new_cause:
                self.collect_sources(trial.world_size)
            most_ranks = max(trial.case.stages(trial.world_size))
            budget.charge(result, most_ranks, failed_runs=1 + self._blame.failed_variants)

    # Blame runs the trials of other clauses. What those leave out is not counted, so the outcome is thrown away.

    def _pinned_trials(self, clause: Clause) -> list[Trial]:
        return pinned_trials(clause, self.settings, Outcome(clause.id))

    def _all_trials(self, clause: Clause) -> Iterator[Trial]:
        for trial, _ in trials(clause, self.generate, self.settings, Outcome(clause.id)):
            yield trial


def _own(findings: list[Finding]) -> list[Finding]:
    """Those that count against the clause that met them."""
    return [finding for finding in findings if not finding.owner]


def _add_finding(findings: list[Finding], new: Finding) -> bool:
    """Append it and return True, or count it under the finding that has the same owner and cause."""
    for finding in findings:
        if finding.owner == new.owner and finding.failure.cause.name == new.failure.cause.name:
            finding.cases += 1
            return False
    findings.append(new)
    return True
