"""Decides the optimizer check for one dtype: which runs to make, and what their differences mean."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conformance.errors import Kind, RankFailed, UsageError
from conformance.ranks import shared_launcher
from conformance.ranks.user_workers import describe
from conformance.result import PropertyResult, Result, Status
from conformance.training import exact
from conformance.training.driver import BrokeDown, Checkpoint, TrainingRun

from .driver import OptimizerDriver, start_workers
from .task import Coupling, LostState, OptimizerPlan, OptimizerTask, ResumedState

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
            self._driver = OptimizerDriver(self._task, self._device, self._timeout, self._folder)
            with closing(self._driver):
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
        with start_workers(self._task, self._device, self._timeout) as workers:
            workers.create(partial(_search, self._task))
            try:
                requirements, self._driven_with = workers.call(methodcaller("find_requirements"))[0]
            except RankFailed as error:
                raise self._does_not_train(error.failure.kind, describe(error.failure)) from None
            self._task = replace(self._task, requirements=requirements)
            if self._task.settings.world_size:
                self._driven_with += f", a process group of {self._task.settings.world_size}"
            try:
                self._coupling = workers.call(methodcaller("coupling"))[0]
            except RankFailed as error:
                self._coupling = Coupling(untested=describe(error.failure))

    def _check_save_and_resume(self) -> PropertyResult:
        saving = self._check_saving()
        early, late = saving.checkpoints
        entries = [self._check_resume(saving, late), self._check_resume(saving, early)]
        for status in ("fails", "cannot be judged"):
            for entry in entries:
                if entry is not None and entry.status == status:
                    return entry
        reason = f"resumed after step {early.done} or {late.done}, it is exact up to step {self._task.steps}"
        return self._entry("holds", reason)

    def _check_saving(self) -> TrainingRun:
        """Returns a run that saves. It must equal one that does not, which is also the control that two runs agree."""
        try:
            saving = self._run(saves=True)
        except BrokeDown as error:
            raise self._fault(error, "it cannot be saved:") from None
        with self._without_checkpoint():
            not_saving = self._run()
            difference = _weights_differ(not_saving, saving)
            if difference:
                self._require_agreement(self._run(repetition=1), not_saving)
                raise _Decided(self._entry("fails", f"calling state_dict() changes the run {difference}", "diverges"))
        return saving

    def _check_resume(self, saving: TrainingRun, checkpoint: Checkpoint) -> PropertyResult | None:
        """None if the resumed run is exact."""
        when = f"resumed after step {checkpoint.done}"
        try:
            resumed = self._run(start=checkpoint)
            states: list[ResumedState] = self._driver.ask("compare_resumed", saving.record.folder)
        except BrokeDown as error:
            what = "stepping" if self._driver.lost_at_load else "loading"
            raise self._fault(error, f"{when}, {what} raises") from None
        lost = _merged(self._driver.lost_at_load)

        weights = _weights_differ(resumed, saving)
        if weights or any(state.first_difference for state in states):
            # A difference is the checkpoint's fault only if an uninterrupted run under the other hash seed lacks it.
            from_both, between_the_two = self._compare_with_other_hash_seed(resumed, saving)
            if weights:
                # Some losses show only later, as that of a group which the scheduler no longer reaches.
                lost = lost or _merged([state.first_state_dict for state in states])
                raise _Decided(self._entry("fails", f"{when}, it diverges {weights}", "diverges", lost))
            if from_both:  # this is reported only if no resume shows it in the weights
                reason = f"{when}, the weights agree so far, but the state differs {from_both}"
                return self._entry("fails", reason, "state differs", lost)
            if between_the_two:
                return self._entry("cannot be judged", f"two uninterrupted runs disagree {between_the_two}")
        if checkpoint.done != self._task.late_save:
            return None

        untested = self._state_without_effect(saving, checkpoint)
        if untested:
            reason = f"a run that skips the load has the same weights, so {untested} was not put to the test"
            return self._entry("cannot be judged", f"{reason}: try more steps, or a larger learning rate")
        # Scratch values have been overwritten by the last step. What still differs may matter in a longer run.
        still_lost = _merged([state.final_attributes for state in states])
        self._lost_without_effect = {path: how for path, how in lost.items() if path in still_lost}
        return None

    def _compare_with_other_hash_seed(self, resumed: TrainingRun, saving: TrainingRun) -> tuple[str, str]:
        """Returns where the resumed state differs from both uninterrupted runs, and where those two differ."""
        with self._without_checkpoint():
            second = self._run(saves=True, other_hash_seed=True)
            self._require_agreement(second, saving, " in another hash order")
            by_rank = self._driver.ask("compare_with_both", resumed.record.folder, saving.record.folder)
        return _first_text([text for text, _ in by_rank]), _first_text([text for _, text in by_rank])

    def _state_without_effect(self, saving: TrainingRun, checkpoint: Checkpoint) -> str:
        """A run that skips the load must get other weights, unless the optimizer has no state but counts."""
        try:
            without_load = self._run(start=checkpoint, skips_load=True)
            if _weights_differ(without_load, saving):
                return ""
            return _first_text(self._driver.ask("differing_state", saving.record.folder))
        except BrokeDown as error:
            if error.kind in ("hang", "crash"):
                raise self._does_not_train(error.kind, error.details) from None
            return ""  # an exception is a difference too

    def _run(self, **fields: Any) -> TrainingRun:
        return self._driver.run(OptimizerPlan(self._driver.layout, **fields))

    def _require_agreement(self, run: TrainingRun, other: TrainingRun, how: str = "") -> None:
        difference = _weights_differ(run, other)
        if difference:
            raise _Decided(self._entry("cannot be judged", f"two uninterrupted runs disagree{how} {difference}"))

    @contextmanager
    def _without_checkpoint(self) -> Iterator[None]:
        """For runs that load nothing. If one breaks down, the resume cannot be judged."""
        try:
            yield
        except BrokeDown as error:
            raise self._does_not_train(error.kind, error.details) from None

    def _does_not_train(self, kind: Kind, details: str) -> _Decided:
        if kind == "mismatch":  # the optimizer has raised
            return _Decided(self._entry("cannot be judged", f"it does not train, even without a checkpoint: {details}"))
        return _Decided(self._entry("cannot be judged", f"the uninterrupted run broke down: {details}"))

    def _fault(self, error: BrokeDown, if_it_raised: str) -> _Decided:
        lost = _merged(self._driver.lost_at_load)
        if error.kind == "mismatch":
            return _Decided(self._entry("fails", f"{if_it_raised} {error.details}", "raises", lost))
        return _Decided(self._entry("fails", f"saving and resuming broke down: {error.details}", error.kind, lost))

    def _entry(self, status: Status, reason: str, symptom: str = "", lost: LostState | None = None) -> PropertyResult:
        lost = lost or {}
        lines = [reason]
        for path, how in lost.items():
            lines.append(f"not restored: {path}: {how}")
        if self._driven_with:
            lines.append(f"driven with {self._driven_with}")
        return PropertyResult(status, "\n".join(lines), stage=symptom, origin=", ".join(lost))


def _weights_differ(run: TrainingRun, expected: TrainingRun) -> str:
    """To the bit, on any rank. Empty if they do not."""
    steps_before = run.plan.start.done if run.plan.start else 0
    difference = exact.first_difference(run.record, expected.record, steps_before)
    if difference is None:
        return ""
    text = f"at step {difference.number}: {difference.text}"
    return f"{text} (rank {difference.rank})" if difference.rank else text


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


def _search(task: OptimizerTask) -> Any:
    from .search import RequirementSearch  # torch is for the workers alone

    return RequirementSearch(task)
