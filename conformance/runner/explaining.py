"""Makes a finding fit to report: shrinks its case, confirms it in fresh processes, and gives it a transcript."""

from conformance.clauses.clause import Clause
from conformance.errors import Failure
from conformance.verdict.outcome import Finding, PassedCase, Trial

from .shrinking import shrink
from .trial_runner import TrialRunner

_SHRINK_SECONDS = {"quick": 1.0, "certify": 3.0, "deep": 30.0}  # by profile, for all findings of one clause
_DID_NOT_RECUR = " (It did not recur in fresh processes: it depends on timing, or on earlier cases.)"


def explain_findings(runner: TrialRunner, clause: Clause, findings: list[Finding]) -> None:
    """Update the findings in place. One that does not recur is dropped, unless it was the clause's first.

    A later failure may be no more than the effect of an earlier one on the workers.
    """
    seconds = _SHRINK_SECONDS[runner.settings.profile] / max(len(findings), 1)
    for index, finding in enumerate(list(findings)):
        is_first = index == 0
        # The first finding stands in any case, so a hang is not waited for a second time.
        skips_confirmation = is_first and finding.failure.kind == "hang"
        if not skips_confirmation and not _shrink_and_confirm(runner, clause, finding, seconds):
            finding.failure.message += _DID_NOT_RECUR
            if not is_first:
                findings.remove(finding)
                continue
        if not finding.failure.calls:
            _add_reference_transcript(runner, clause, finding)


def _shrink_and_confirm(runner: TrialRunner, clause: Clause, finding: Finding, seconds: float) -> bool:
    """Whether the failure recurs in fresh processes. If so, the finding gets the smallest witness that shows it."""
    *previous, failing = finding.witness

    def failure_of(trial: Trial) -> Failure | None:
        """Only a failure of the same cause counts, so that shrinking does not trade one fault for another."""
        failure = runner.try_variant(clause, trial)
        if failure is not None and failure.cause.name == finding.failure.cause.name:
            return failure
        return None

    def is_valid_reduction(trial: Trial) -> bool:
        # The reference must pass it. A cut may spoil the part of the case after the failure, which never runs here.
        return failure_of(trial) is not None and isinstance(runner.judge_reference(clause, trial), PassedCase)

    if finding.failure.kind == "hang":
        witnesses = [finding.witness]
    else:
        smallest = shrink(failing, is_valid_reduction, seconds)
        # The last two are for a fault that needs state which an earlier case left in the process.
        witnesses = [[smallest], [failing], [failing, failing], [*previous, failing]]

    for witness in witnesses:
        runner.worlds.close()  # the next trial starts fresh workers
        for trial in witness:
            last_failure = failure_of(trial)
        if last_failure is not None:
            finding.witness = witness
            finding.failure = last_failure
            return True
    return False


def _add_reference_transcript(runner: TrialRunner, clause: Clause, finding: Finding) -> None:
    """A rank that hangs or dies leaves no transcript, so show the calls that the case makes on the reference."""
    result = runner.judge_reference(clause, finding.witness[-1])
    if isinstance(result, PassedCase):
        finding.failure.calls = list(result.calls)
