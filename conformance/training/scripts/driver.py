"""Runs a user's script in any layout, in scratch folders. Importing this needs no torch."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.ranks.launcher import Launcher, Placement
from conformance.record.records import RunRecord

from .. import rows
from ..driver import Checkpoint, Driver, Feed, Plan, TrainingRun
from ..layout import ALONE, Layout
from . import job, snapshots
from .assignment import Assignment
from .command import Command
from .workspace import Workspace

WORKER_MODULES = ("conformance.training.scripts.rank",)  # for a launcher to import, so that each rank need not


@dataclass(frozen=True)
class ScriptSettings:
    command: Command
    launcher: Launcher
    placement: Placement
    timeout: float


class ScriptDriver(Driver):
    """Each run has new processes."""

    chooses_rows = True

    def __init__(
        self, settings: ScriptSettings, layouts: list[Layout], updates: int, wanted: Collection[str], folder: Path
    ) -> None:
        super().__init__(layouts, updates, wanted, folder)
        self._settings, self.command = settings, settings.command
        self.assignments: dict[Plan, Assignment] = {}
        self.workspace = workspace_for(settings.command, folder)
        self._least_devices = 0

    def show_devices(self, count: int) -> None:
        """From now on at least so many. What has broken down may be tried again."""
        self._least_devices = count
        self.runs = {plan: run for plan, run in self.runs.items() if isinstance(run, TrainingRun)}

    def saving(self, unbroken: TrainingRun) -> TrainingRun:
        return unbroken

    def shuffled(self, run: TrainingRun) -> Plan | None:
        if not self.assignments[run.plan].keeps_rows or not rows.at_loader(run.record):
            return None
        feed = Feed(run.record.folder, run.record.folder, at_loader=True)
        return replace(run.plan.probing(keeps_state=False), feed=feed, shuffles_rows=True)

    def gives_different_rows(self, layouts: list[Layout]) -> bool:
        for run in self.runs.values():
            if isinstance(run, TrainingRun) and run.plan.layout == ALONE and run.record.updates:
                found = rows.contents(run.record, 1, rows.at_loader(run.record))
                return len(found) != 1 or found.total() == 1
        return True

    def saved_outside(self) -> list[Path]:
        """The files with tensors that the runs have left outside the scratch folder."""
        listings = [one.written_outside for one in self.assignments.values() if one.written_outside.exists()]
        files = {Path(os.fsdecode(name)) for listing in listings for name in listing.read_bytes().split(b"\0")}
        return sorted(file for file in files if file.is_file() and snapshots.holds_tensors(file))

    def _make(self, plan: Plan, folder: Path) -> TrainingRun:
        done, checkpoint = 0, None
        self.workspace.prepare(plan.start.folder if plan.start else None)
        if plan.start is not None:
            done = plan.start.done_before + plan.start.done
            last = snapshots.last_written(plan.start.folder, snapshots.manifest_of(plan.start.folder).logs)
            checkpoint = self.workspace.output / last
        is_baseline = (
            plan.layout == ALONE
            and plan.probes.controlled
            and not any((plan.feed, plan.start, plan.updates, plan.repetition))
        )
        self.assignments[plan] = assignment = Assignment(
            plan,
            self.command.filled(plan.layout, self.workspace.output, checkpoint),
            self.workspace,
            folder,
            self._settings.placement,
            updates=plan.updates or max(self.updates - done, 1),
            model_parallel=min(self.command.model_parallel, plan.layout.ranks),
            keeps_rows=is_baseline,
            most_ranks=0 if self.runs else max(layout.ranks for layout in self.layouts),
            least_devices=self._least_devices,
        )
        job.run(self._settings.launcher, assignment, self._settings.timeout)
        record = RunRecord(folder, plan.layout.ranks)
        if not any(facts.updates for facts in record.facts) and plan.start is None:
            raise job.without_update(assignment)
        checkpoints = [Checkpoint(one, snapshots.folder_of(folder, one), done) for one in snapshots.saves_in(folder)]
        return TrainingRun(plan, record, checkpoints)


def workspace_for(command: Command, folder: Path) -> Workspace:
    working = Path.cwd()
    script_folder = working if command.is_module else Path(command.words[0]).resolve().parent
    return Workspace(folder / "scratch" / "files", working, script_folder, command.has("folder"))
