"""Runs one clause's cases on an implementation, and makes each failure as small as time allows."""

import contextlib
import hashlib
import operator
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from conformance.clauses import ownership
from conformance.clauses.case import Case, to_data
from conformance.clauses.clause import Clause
from conformance.clauses.ownership import Owned
from conformance.errors import CannotRun, Failure, Inapplicable, RankFailed, UsageError
from conformance.loading.sources import Trace
from conformance.ranks import Worlds
from conformance.verdict.outcome import Evidence, Finding, Outcome, Trial

from . import execution
from .allowance import Allowance
from .blame import Blame, Misplaced
from .settings import USUAL_TIMEOUT, Settings
from .shrinking import shrink
from .timeouts import IDLE_SECONDS, Timeouts
from .trials import trials

_SHRINK_SECONDS = {"quick": 1.0, "certify": 3.0, "deep": 30.0}


class ClauseRunner:
    """`generate` gives the generated cases of a clause id. A failure may be passed on to the clauses in `others`."""

    def __init__(
        self,
        worlds: Worlds,
        settings: Settings,
        generate: Callable[[str], Iterable[Case]] = lambda id: (),
        others: Collection[str] = (),
    ) -> None:
        self.worlds, self.settings, self.generate, self._others = worlds, settings, generate, others
        self.compared: list[tuple[Case, frozenset[str]]] = []  # the last clause's, and the points that each missed
        self._blame = Blame(self._variant, lambda clause: trials(clause, self.generate, settings, Outcome(clause.id)))
        self._timeouts = Timeouts(settings)
        self._sources: frozenset[Trace] = frozenset()

    def run(self, clause: Clause, explain: bool = True) -> Outcome:
        """The pinned cases, then the generated ones. Without `explain` it ends at the first failure, as that is."""
        outcome, start = Outcome(clause.id), time.monotonic()
        findings: list[Finding] = []
        self.compared = []
        try:
            self._search(clause, outcome, findings, go_on=explain)
            seconds = _SHRINK_SECONDS[self.settings.profile] / max(len(findings), 1)
            for place, finding in enumerate(list(findings) if explain else ()):
                if not self._explain(clause, finding, seconds, later=place > 0):
                    findings.remove(finding)
                elif not finding.failure.calls:
                    self._transcribe(clause, finding)
        except CannotRun as error:
            outcome.not_run = "" if findings else str(error)
        except UsageError as error:
            findings.clear()
            outcome.not_run = outcome.refusal = f"cannot use the implementation {self.settings.impl}: {error}"
        outcome.passed_on = [finding for finding in findings if finding.owner]
        outcome.conclude([finding for finding in findings if not finding.owner])
        outcome.sources = self._sources
        if findings:
            self.worlds.close()  # whatever it left behind must not fail the next clause
        outcome.seconds = round(time.monotonic() - start, 3)
        return outcome

    def attempt(self, clause: Clause, trial: Trial, timeout: float | None = None) -> Failure | None:
        result = self.judge(clause, trial, timeout)
        return result if isinstance(result, Failure) else None

    def judge_for_its_own(self, clause: Clause, trial: Trial) -> Failure | Evidence:
        """Without the borrowed features that are seen to fail."""
        _, result = self._blame.run(self.judge, clause, trial, [])
        return result.failure if isinstance(result, Misplaced) else result

    def judge(self, clause: Clause, trial: Trial, timeout: float | None = None) -> Failure | Evidence:
        """Raises `Inapplicable` if the trusted side rejects the case."""
        evidence, earlier = Evidence(compared=False), None
        with self._folder(trial.case) as folder:
            for stage, size in enumerate(trial.case.stages(trial.world_size)):
                task = partial(execution.check, self.settings.impl, self.settings.folder, clause.id, trial.case)
                task = partial(task, stage=stage, earlier=earlier, folder=folder)
                by_rank = self._perform(task, size, stage, timeout, trial.case.timeouts)
                if isinstance(by_rank, Failure):
                    return replace(by_rank, calls=by_rank.calls and [*evidence.calls, *by_rank.calls])
                evidence = reduce(operator.or_, (found for found, _ in by_rank), evidence)
                if (earlier := by_rank[0][1]) is None:
                    break
        self._sources |= evidence.sources
        return evidence

    def _perform(
        self, task: Callable[[], Any], size: int, stage: int, timeout: float | None, times: int
    ) -> list[Any] | Failure:
        settings, timeouts = self.settings, self._timeouts
        deadline = time.monotonic() + timeouts.seconds
        try:
            return self.worlds.of(size, restarted=stage % 2 == 1).run(
                task,
                size,
                timeouts.limit(timeout) * times,
                prepare=partial(execution.prepare, settings.impl, settings.folder),
                idle_timeout=IDLE_SECONDS if timeout else timeouts.idle_seconds,
            )
        except RankFailed as error:
            timeouts.waited_out += error.failure.kind == "hang" and timeout is None and time.monotonic() >= deadline
            return error.failure

    @contextlib.contextmanager
    def _folder(self, case: Case) -> Iterator[Path | None]:
        if not case.uses_folder:
            yield None
            return
        parent = self.settings.shared_folder or self.worlds.launcher.folder
        with tempfile.TemporaryDirectory(prefix="torchcert-", dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def _collect_sources(self, size: int) -> None:
        """A case that fails reports none, and an edit may be its cause."""
        task = partial(execution.new_sources, self.settings.impl, self.settings.folder)
        with contextlib.suppress(RankFailed, CannotRun):
            self._sources = self._sources.union(*self.worlds.of(size).run(task, size))

    def _search(self, clause: Clause, outcome: Outcome, findings: list[Finding], go_on: bool) -> None:
        """Adds a finding for each cause. A hang ends it."""
        earlier: list[Trial] = []
        excused: list[frozenset[Owned]] = []
        self._blame.begin()
        allowance, digest = Allowance(), hashlib.sha256()
        pending = trials(clause, self.generate, self.settings, outcome)
        for trial, pinned in pending:
            if any(not finding.owner for finding in findings) and not allowance.admits_next():
                outcome.not_tried += 1
                continue
            # The clause has failed by now, so ranks that rest are not worth the whole wait.
            judge = partial(self.judge, timeout=USUAL_TIMEOUT if findings and not self.settings.timeout else None)
            self._blame.failed_variants = 0
            try:
                trial, result = self._blame.run(judge, clause, trial, excused)
                while isinstance(result, Misplaced) and result.owner in self._others:
                    _note(findings, Finding(result.failure, [result.trial], owner=result.owner))
                    excused.append(ownership.features(result.trial.case))
                    trial, result = self._blame.run(judge, clause, trial, excused)
                result = result.failure if isinstance(result, Misplaced) else result
            except Inapplicable as error:
                outcome.rejection = f"{error}, for the case {to_data(trial.case)}"
                if pinned and not findings:
                    raise CannotRun(f"the judge could not run a pinned case: {outcome.rejection}") from None
                outcome.inapplicable += 1
                continue
            except CannotRun:
                if not findings:
                    raise
                outcome.not_tried += 1 + sum(1 for _ in pending)
                return
            digest.update(ascii(trial).encode())
            outcome.digest = digest.hexdigest()[:16]
            outcome.count(trial, result)
            if isinstance(result, Evidence):
                earlier = [trial]
                self.compared += [(trial.case, result.missed)] if result.compared else []
                continue
            _note(findings, Finding(result, [*earlier, trial]))
            if not go_on or result.kind == "hang":
                outcome.not_tried += sum(1 for _ in pending) if go_on else 0
                return
            if findings[-1].failure is result:
                self._collect_sources(trial.world_size)
            allowance.charge(result, max(trial.case.stages(trial.world_size)), 1 + self._blame.failed_variants)

    def _explain(self, clause: Clause, finding: Finding, seconds: float, later: bool) -> bool:
        """Whether it stands. A `later` one must recur in fresh processes, or it may be the effect of an earlier one."""
        *earlier, first = finding.witness
        failure = finding.failure
        if failure.kind == "hang" and not later:
            return True
        witnesses = [finding.witness]
        if failure.kind != "hang":
            smallest = shrink(
                first, lambda trial: bool(self._recurs(clause, trial, failure)) and self._sound(clause, trial), seconds
            )
            witnesses = [[smallest], [first], [first, first], [*earlier, first]]
        for witness in witnesses:
            self.worlds.close()
            if again := [self._recurs(clause, trial, failure) for trial in witness][-1]:
                finding.witness, finding.failure = witness, again
                return True
        failure.message += " (It did not recur in fresh processes: it depends on timing, or on earlier cases.)"
        return not later

    def _on_reference(self, clause: Clause, trial: Trial) -> Failure | Evidence | None:
        with contextlib.suppress(Inapplicable):
            return ClauseRunner(self.worlds, replace(self.settings, impl="reference")).judge(
                clause, trial, USUAL_TIMEOUT
            )
        return None

    def _sound(self, clause: Clause, trial: Trial) -> bool:
        """Whether a mended implementation could pass. An early failure hides what a cut did to the rest of the case."""
        return isinstance(self._on_reference(clause, trial), Evidence)

    def _transcribe(self, clause: Clause, finding: Finding) -> None:
        """A rank that hangs or dies leaves no transcript. The same calls on the reference do."""
        if isinstance(result := self._on_reference(clause, finding.witness[-1]), Evidence):
            finding.failure.calls = list(result.calls)

    def _variant(self, clause: Clause, trial: Trial) -> Failure | None:
        """Tries a variant of a failure, for which a hang is not worth the whole wait."""
        try:
            return self.attempt(clause, trial, timeout=min(self.settings.timeout or USUAL_TIMEOUT, USUAL_TIMEOUT))
        except Inapplicable:
            return None

    def _recurs(self, clause: Clause, trial: Trial, failure: Failure) -> Failure | None:
        """The trial's failure, if it has the same cause. A cut must not trade one fault for another."""
        found = self._variant(clause, trial)
        return found if found and found.cause.name == failure.cause.name else None


def _note(findings: list[Finding], new: Finding) -> None:
    for finding in findings:
        if finding.owner == new.owner and finding.failure.cause.name == new.failure.cause.name:
            finding.cases += 1
            return
    findings.append(new)
