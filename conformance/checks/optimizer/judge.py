"""Decides the optimizer check for one dtype: which runs to make, and what their differences mean.

A run that decides is the first in its process, as in a real job, so that no global carries anything into it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conformance.errors import RankFailed, UsageError
from conformance.ranks import shared_launcher
from conformance.ranks.user_workers import Workers, describe
from conformance.result import PropertyResult, Result, Status

from .task import Coupling, LostState, OptimizerTask, ResumedState

COUPLED = "the groups are coupled"
_NEEDS_GROUP = re.compile(r"init_process_group|(process.?group|distributed)\b[\w ]* initiali[sz]ed", re.IGNORECASE)


def check_one_dtype(task: OptimizerTask, device: str, timeout: float) -> Result:
    """The result has one property, named for the dtype.

    Of a failure, its `stage` says in a word or two how that showed, and its `origin` lists the state that was lost.
    """
    if task.settings.world_size:
        return _judge(task, device, timeout)
    # First without a process group, since a factory may set up its own.
    try:
        result = _judge(task, device, timeout)
        if not _NEEDS_GROUP.search(result.properties[task.dtype].text):
            return result
    except UsageError as error:
        if not _NEEDS_GROUP.search(str(error)):
            raise
    world_size = 2 if str(device) == "cpu" else 1  # there may be only one card
    return _judge(replace(task, settings=replace(task.settings, world_size=world_size)), device, timeout)


def _judge(task: OptimizerTask, device: str, timeout: float) -> Result:
    # The launcher's folder is removed when this process ends, however it does.
    with TemporaryDirectory(dir=shared_launcher().folder) as folder:
        return _OptimizerJudge(task, device, timeout, Path(folder)).result()


class _Decided(Exception):
    """Ends the check of a dtype early."""

    def __init__(self, entry: PropertyResult) -> None:
        self.entry = entry


class _OptimizerJudge:
    def __init__(self, task: OptimizerTask, device: str, timeout: float, folder: Path) -> None:
        self._task, self._device, self._timeout, self._folder = task, device, timeout, folder
        self._driven_with = ""
        self._coupling = Coupling()
        self._lost_without_effect: LostState = {}

    def result(self) -> Result:
        try:
            self._find_requirements_and_coupling()
            entry = self._check_save_and_resume()
        except _Decided as decided:
            entry = decided.entry

        result, dtype = Result(), self._task.dtype
        # Some optimizers couple their groups by design, so only the user can make it a fault.
        must_be_independent = self._task.settings.independent_groups
        if self._coupling.found and must_be_independent and entry.status != "fails":
            entry = self._entry("fails", f"{COUPLED}: {self._coupling.found}", "coupled")
        elif self._coupling.found:
            result.note(f"{dtype}: {COUPLED}: {self._coupling.found}")
        elif self._coupling.untested and must_be_independent and entry.status == "holds":
            reason = f"independent groups could not be tested: {self._coupling.untested}"
            entry = self._entry("cannot be judged", reason)
        if entry.status == "holds":
            for path, how in self._lost_without_effect.items():
                result.note(f"{dtype}: not restored, though without effect so far: {path}: {how}")
        result.properties[dtype] = entry
        return result

    def _find_requirements_and_coupling(self) -> None:
        with self._process() as workers:
            with self._uninterrupted():
                requirements, self._driven_with = workers.call(methodcaller("find_requirements", "plain"))[0]
            self._task = replace(self._task, requirements=requirements)
            if self._task.settings.world_size:
                self._driven_with += f", a process group of {self._task.settings.world_size}"
            try:
                self._coupling = workers.call(methodcaller("coupling"))[0]
            except RankFailed as error:
                self._coupling = Coupling(untested=describe(error.failure))

    def _check_save_and_resume(self) -> PropertyResult:
        task = self._task
        self._check_saving()
        entries = [self._check_resume(task.late_save), self._check_resume(task.early_save)]
        for status in ("fails", "cannot be judged"):
            for entry in entries:
                if entry is not None and entry.status == status:
                    return entry
        reason = f"resumed after step {task.early_save} or {task.late_save}, it is exact up to step {task.steps}"
        return self._entry("holds", reason)

    def _check_saving(self) -> None:
        """The run that saves must equal one that does not. That is also the control that two runs agree."""
        with self._process() as workers, self._blamed("it cannot be saved:"):
            workers.call(methodcaller("train", "whole", saving=True))
            difference = _ask(workers, "weights_differ", "whole", "plain")
        if difference:  # the search built the optimizer more than once in its process, so its run is made again
            difference = self._train("plain", against="whole")
        if difference:
            self._require_agreement(self._train("again", against="plain"))
            raise _Decided(self._entry("fails", f"calling state_dict() changes the run {difference}", "diverges"))

    def _check_resume(self, step: int) -> PropertyResult | None:
        """Resumes after that step. None if the run is exact."""
        when, is_late = f"resumed after step {step}", step == self._task.late_save
        untested = ""
        with self._process(restarted=True) as workers:
            with self._blamed(f"{when}, loading raises"):
                lost = _merged(workers.call(methodcaller("load", "whole", step)))
            with self._blamed(f"{when}, stepping raises", lost):
                states: list[ResumedState] = workers.call(methodcaller("go_on", "resumed"))
                weights = _ask(workers, "weights_differ", "resumed", "whole")
            if is_late and not weights:
                with self._uninterrupted():
                    untested = _ask(workers, "state_without_effect")
        if weights or any(state.first_difference for state in states):
            entry = self._explain_difference(when, weights, lost, states)
            if entry is not None:
                return entry
        if untested:
            reason = f"a run that skips the load has the same weights, so {untested} was not put to the test"
            return self._entry("cannot be judged", f"{reason}: try more steps, or a larger learning rate")
        if is_late:
            # Scratch values have been overwritten by the last step. What still differs may matter in a longer run.
            still_lost = _merged([state.final_attributes for state in states])
            self._lost_without_effect = {path: how for path, how in lost.items() if path in still_lost}
        return None

    def _explain_difference(
        self, when: str, weights: str, lost: LostState, states: list[ResumedState]
    ) -> PropertyResult | None:
        """A difference is the checkpoint's fault only if an uninterrupted run under the other hash seed lacks it."""
        with self._process(restarted=True) as workers, self._uninterrupted():
            workers.call(methodcaller("train", "second", saving=True))
            self._require_agreement(_ask(workers, "weights_differ", "second", "whole"), " in another hash order")
            by_rank = workers.call(methodcaller("state_differs", "resumed", "whole", "second"))
        if weights:
            # Some losses show only later, as that of a group which the scheduler no longer reaches.
            lost = lost or _merged([state.first_state_dict for state in states])
            raise _Decided(self._entry("fails", f"{when}, it diverges {weights}", "diverges", lost))
        from_both = _first_text([text for text, _ in by_rank])
        if from_both:  # it is reported only if no resume shows it in the weights
            reason = f"{when}, the weights agree so far, but the state differs {from_both}"
            return self._entry("fails", reason, "state differs", lost)
        between_the_two = _first_text([text for _, text in by_rank])
        if between_the_two:
            return self._entry("cannot be judged", f"two uninterrupted runs disagree {between_the_two}")
        return None

    def _train(self, name: str, against: str) -> str:
        with self._process() as workers, self._uninterrupted():
            workers.call(methodcaller("train", name, saving=False))
            return _ask(workers, "weights_differ", name, against)

    def _require_agreement(self, difference: str, how: str = "") -> None:
        if difference:
            raise _Decided(self._entry("cannot be judged", f"two uninterrupted runs disagree{how} {difference}"))

    @contextmanager
    def _process(self, restarted: bool = False) -> Iterator[Workers[Any]]:
        size = self._task.settings.world_size
        with Workers[Any](size or 1, self._device, self._timeout, restarted, grouped=size is not None) as workers:
            workers.create(partial(_runs, self._task, self._folder))
            yield workers

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        try:
            yield
        except RankFailed as error:
            what = "the uninterrupted run broke down:"
            if error.failure.kind == "mismatch":
                what = "it does not train, even without a checkpoint:"
            raise _Decided(self._entry("cannot be judged", f"{what} {describe(error.failure)}")) from None

    @contextmanager
    def _blamed(self, raises: str, lost: LostState | None = None) -> Iterator[None]:
        try:
            yield
        except RankFailed as error:
            kind = error.failure.kind
            what, symptom = (raises, "raises") if kind == "mismatch" else ("saving and resuming broke down:", kind)
            raise _Decided(self._entry("fails", f"{what} {describe(error.failure)}", symptom, lost)) from None

    def _entry(self, status: Status, reason: str, symptom: str = "", lost: LostState | None = None) -> PropertyResult:
        lost = lost or {}
        lines = [reason]
        for path, how in lost.items():
            lines.append(f"not restored: {path}: {how}")
        if self._driven_with:
            lines.append(f"driven with {self._driven_with}")
        return PropertyResult(status, "\n".join(lines), stage=symptom, origin=", ".join(lost))


def _ask(workers: Workers[Any], method: str, *arguments: object) -> str:
    return _first_text(workers.call(methodcaller(method, *arguments)))


def _first_text(by_rank: list[str]) -> str:
    """The first that is not empty, with its rank."""
    for rank, text in enumerate(by_rank):
        if text:
            return f"{text} (rank {rank})" if rank else text
    return ""


def _merged(by_rank: list[LostState]) -> LostState:
    """Where several ranks have lost the same state, the lowest says how."""
    merged: LostState = {}
    for lost in by_rank:
        for path, how in lost.items():
            merged.setdefault(path, how)
    return merged


def _runs(task: OptimizerTask, folder: Path) -> Any:
    from .runs import OptimizerRuns  # torch is for the workers alone

    return OptimizerRuns(task, folder)
