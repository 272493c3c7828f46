"""Decides the optimizer check for one dtype: which runs to make, and what their differences mean.

A run that decides is the first in its process, as in a real job, so that no global carries anything into it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

from conformance.checks.finding import Finding, Status
from conformance.errors import RankFailed, UsageError
from conformance.ranks.user_workers import Workers, describe

from .job import Coupling, Job, Resumed

_LATENT = "state differs"  # told only if no pause shows it in the weights
_UNTRAINABLE = "it does not train, even without a checkpoint:"
_NEEDS_GROUP = re.compile(r"init_process_group|(process.?group|distributed)\b[\w ]* initiali[sz]ed", re.IGNORECASE)


class _Concluded(Exception):
    """Holds the finding."""


@dataclass
class OptimizerJudge:
    job: Job
    device: str
    timeout: float
    driven: str = ""

    def finding(self) -> Finding:
        """First without a process group, since a factory may set up its own."""
        if self.job.settings.world_size:
            return self._judge()
        settings = replace(self.job.settings, world_size=2 if str(self.device) == "cpu" else 1)  # there may be one card
        grouped = replace(self, job=replace(self.job, settings=settings))
        try:
            finding = self._judge()
        except UsageError as error:
            if not _NEEDS_GROUP.search(str(error)):
                raise
        else:
            if not _NEEDS_GROUP.search(finding.reason):
                return finding
        return grouped._judge()

    def _judge(self) -> Finding:
        coupling = Coupling()
        try:
            coupling = self._rehearse()
            self._save()
            findings = map(self._resume, self.job.pauses)
            finding = min(findings, key=lambda finding: ("failed", "incomplete", "passed").index(finding.status))
        except _Concluded as concluded:
            finding = concluded.args[0]
        return self._with_groups(finding, coupling)

    def _with_groups(self, finding: Finding, coupling: Coupling) -> Finding:
        """Some optimizers couple their groups by design, so only the user can make it a fault."""
        declared, coupled = self.job.settings.independent_groups, f"the groups are coupled: {coupling.found}"
        if coupling.found and declared and finding.status != "failed":
            return self._finding("failed", coupled, "coupled")
        if coupling.untested and declared and finding.status == "passed":
            return self._finding("incomplete", f"independent groups could not be tested: {coupling.untested}")
        return replace(finding, remark=coupled if coupling.found else "")

    def _rehearse(self) -> Coupling:
        with self._process() as workers:
            with self._uninterrupted():
                concessions, self.driven = workers.call(methodcaller("rehearse", "plain"))[0]
            self.job, size = replace(self.job, concessions=concessions), self.job.settings.world_size
            self.driven += f", a process group of {size}" if size else ""
            try:
                return workers.call(methodcaller("coupling"))[0]
            except RankFailed as error:
                return Coupling(untested=describe(error.failure))

    def _save(self) -> None:
        """The run that saves must equal one that does not. That is also the control that two runs agree."""
        with self._process() as workers, self._blamed("it cannot be saved:"):
            workers.call(methodcaller("train", "whole", saving=True))
            difference = _said(workers, "weights_differ", "whole", "plain")
        # The rehearsal built the optimizer more than once in its process, so its run is made again.
        if difference and (difference := self._train("plain", against="whole")):
            self._require_agreement(self._train("again", against="plain"))
            raise _Concluded(self._finding("failed", f"calling state_dict() changes the run {difference}", "diverges"))

    def _resume(self, pause: int) -> Finding:
        when = f"resumed after step {pause}"
        with self._process(restarted=True) as workers:
            with self._blamed(f"{when}, loading raises"):
                lost = _merged(workers.call(methodcaller("load", "whole", pause)))
            with self._blamed(f"{when}, stepping raises", lost):
                by_rank: list[Resumed] = workers.call(methodcaller("go_on", "resumed"))
                weights, state = _first([one.weights for one in by_rank]), _first([one.state for one in by_rank])
            with self._uninterrupted():
                idle = _said(workers, "state_without_effect") if pause == max(self.job.pauses) and not weights else ""
        if (weights or state) and (finding := self._blame(when, weights, lost, by_rank)):
            return finding
        if idle:
            reason = f"a run that skips the load has the same weights, so {idle} was not put to the test"
            return self._finding("incomplete", f"{reason}: try more steps, or a larger learning rate")
        # Scratch values have caught up by now. What has not may matter in a longer run.
        lasting = _merged([one.lasting for one in by_rank])
        late, early = self.job.pauses
        reason = f"resumed after step {early} or {late}, it is exact up to step {self.job.steps}"
        return self._finding("passed", reason, lost={name: how for name, how in lost.items() if name in lasting})

    def _blame(self, when: str, weights: str, lost: dict[str, str], by_rank: list[Resumed]) -> Finding | None:
        """A difference is the checkpoint's only if an uninterrupted run under the other hash seed lacks it."""
        with self._process(restarted=True) as workers, self._uninterrupted():
            workers.call(methodcaller("train", "second", saving=True))
            self._require_agreement(_said(workers, "weights_differ", "second", "whole"), " in another hash order")
            states = workers.call(methodcaller("state_differs", "resumed", "whole", "second"))
        if weights:
            # Some losses show only later, as that of a group which the scheduler no longer reaches.
            lost = lost or _merged([one.soon for one in by_rank])
            raise _Concluded(self._finding("failed", f"{when}, it diverges {weights}", "diverges", lost))
        if state := _first([steady for steady, _ in states]):
            reason = f"{when}, the weights agree so far, but the state differs {state}"
            return self._finding("failed", reason, _LATENT, lost)
        if state := _first([unsteady for _, unsteady in states]):
            return self._finding("incomplete", f"two uninterrupted runs disagree {state}")
        return None

    def _train(self, name: str, against: str) -> str:
        with self._process() as workers, self._uninterrupted():
            workers.call(methodcaller("train", name, saving=False))
            return _said(workers, "weights_differ", name, against)

    def _require_agreement(self, difference: str, how: str = "") -> None:
        if difference:
            raise _Concluded(self._finding("incomplete", f"two uninterrupted runs disagree{how} {difference}"))

    @contextmanager
    def _process(self, restarted: bool = False) -> Iterator[Workers[Any]]:
        size = self.job.settings.world_size
        with Workers[Any](size or 1, self.device, self.timeout, restarted, grouped=size is not None) as workers:
            workers.create(partial(_runs, self.job))
            yield workers

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        try:
            yield
        except RankFailed as error:
            what = _UNTRAINABLE if error.failure.kind == "mismatch" else "the uninterrupted run broke down:"
            raise _Concluded(self._finding("incomplete", f"{what} {describe(error.failure)}")) from None

    @contextmanager
    def _blamed(self, raises: str, lost: dict[str, str] | None = None) -> Iterator[None]:
        try:
            yield
        except RankFailed as error:
            kind = error.failure.kind
            what, symptom = (raises, "raises") if kind == "mismatch" else ("saving and resuming broke down:", kind)
            raise _Concluded(self._finding("failed", f"{what} {describe(error.failure)}", symptom, lost)) from None

    def _finding(self, status: Status, reason: str, symptom: str = "", lost: dict[str, str] | None = None) -> Finding:
        return Finding(self.job.dtype, status, reason, lost or {}, self.driven, symptom)


def _said(workers: Workers[Any], method: str, *arguments: object) -> str:
    return _first(workers.call(methodcaller(method, *arguments)))


def _first(by_rank: list[str]) -> str:
    return next((f"{text} (rank {rank})" if rank else text for rank, text in enumerate(by_rank) if text), "")


def _merged(by_rank: list[dict[str, str]]) -> dict[str, str]:
    return {name: how for lost in reversed(by_rank) for name, how in lost.items()}


def _runs(job: Job) -> Any:
    from .runs import OptimizerRuns  # torch is for the workers alone

    return OptimizerRuns(job)
