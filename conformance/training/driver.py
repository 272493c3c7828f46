"""What the properties ask of a driver: make the run that a plan describes, and return its record."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from conformance.errors import Kind
from conformance.record.probes import Probes
from conformance.record.records import RunRecord

from .layout import ALONE, Layout

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Checkpoint:
    """A folder as a kill would leave it, after `done` updates of the run that saved it."""

    done: int
    folder: Path
    done_before: int = 0  # by the runs that this one was resumed from


@dataclass(frozen=True)
class Feed:
    """Gives a script the rows of another run. `own` is the record of its layout with its own rows."""

    source: Path
    own: Path
    at_loader: bool


@dataclass(frozen=True)
class Plan:
    layout: Layout
    probes: Probes = Probes()  # noqa: RUF009  (frozen)
    plain: bool = False  # the user's baseline, in place of the code that is checked
    updates: int | None = None  # fewer than usual
    saves: bool = False
    start: Checkpoint | None = None
    feed: Feed | None = None
    shuffles_rows: bool = False  # within each batch that the driver deals or feeds
    is_fresh: bool = False  # in processes that have made no other run
    repetition: int = 0  # tells a run from an equal one that was made before

    def probing(self, **changes: Any) -> "Plan":
        """The same run with other probes, and without its saves."""
        return replace(self, probes=replace(self.probes, **changes), saves=False)

    def __str__(self) -> str:
        kind = "controlled" if self.probes.controlled else "natural"
        text = f"{kind} run with {self.layout}"
        extras = {
            "the plain baseline": self.plain,
            "restarted": self.start,
            "fed": self.feed,
            "with its rows in another order": self.shuffles_rows,
            "with noise": self.probes.noise_seed is not None,
            "watching its precision": self.probes.watches_precision,
            "tracing its modules": self.probes.traces_update,
        }
        return ", ".join([text, *(words for words, applies in extras.items() if applies)])


@dataclass
class TrainingRun:
    plan: Plan
    record: RunRecord
    checkpoints: list[Checkpoint] = field(default_factory=list)
    reused_processes: bool = False


class BrokeDown(Exception):
    """The user's code raised, hung or crashed. It is a `refusal` if all ranks raised at a load, and not by accident."""

    def __init__(self, layout: Layout, when: str, kind: Kind, details: str, is_refusal: bool = False) -> None:
        super().__init__(f"with {layout}, {when}: {details}")
        self.layout, self.when, self.kind, self.details, self.is_refusal = layout, when, kind, details, is_refusal
        self.is_at_start = False  # before any load or update
        self.is_erratic = False  # the same run has also been seen to work


class Driver(ABC):
    """Makes each run once. `wanted` are the properties that are judged, which decides what the runs record."""

    has_plain = False
    chooses_rows = False  # the user's code does, so two runs may see different ones

    def __init__(self, layouts: list[Layout], updates: int, wanted: Collection[str], folder: Path) -> None:
        self.layouts, self.updates, self.wanted, self.folder = layouts, updates, wanted, folder
        self.baseline_layout = ALONE
        self.keeps_autocast = False  # in controlled runs, for code that cannot do without it
        self.runs: dict[Plan, TrainingRun | BrokeDown] = {}
        self.round_offs: dict[Any, Any] = {}
        self.distances: dict[str, list[float]] = {}  # of each comparison, by update, as multiples of the tolerance
        self.module_stages: dict[str, dict[str, str]] = {}  # of the first failure that was traced
        self._folders = 0
        self._progress = tqdm(unit=" runs", delay=2, leave=False, disable=None)

    @abstractmethod
    def _make(self, plan: Plan, folder: Path) -> TrainingRun:
        """The record goes into `folder`."""

    @abstractmethod
    def saving(self, unbroken: TrainingRun) -> TrainingRun:
        """A run like that one, which has left checkpoints."""

    def shuffled(self, run: TrainingRun) -> Plan | None:
        """The plan of a run like that one, whose batches have their rows in another order. None if there is no way."""
        return replace(run.plan.probing(keeps_state=False), shuffles_rows=True)

    def can_save(self) -> bool:
        return True

    def gives_different_rows(self, layouts: list[Layout]) -> bool:
        """False if all pieces of every batch are equal, so that sharing nothing would do no harm."""
        return True

    def isolate(self) -> bool:
        """From now on no run shares its processes with another. False if none did."""
        return False

    def close(self) -> None:
        self._progress.close()

    def run(self, plan: Plan) -> TrainingRun:
        """Raises `BrokeDown`."""
        if plan not in self.runs:
            self._progress.set_description(str(plan), refresh=False)
            self._progress.update()
            try:
                self.runs[plan] = self._make(plan, self.new_folder())
            except BrokeDown as error:
                self.runs[plan] = error
        outcome = self.runs[plan]
        if isinstance(outcome, BrokeDown):
            raise outcome
        return outcome

    def attempt(self, plan: Plan) -> TrainingRun | None:
        """For a run that we have disturbed, where an exception may be our doing. Only a crash is raised."""
        try:
            return self.run(plan)
        except BrokeDown as error:
            if error.kind == "crash":
                raise
            return None

    def new_folder(self) -> Path:
        self._folders += 1
        folder = self.folder / str(self._folders)
        folder.mkdir()
        return folder

    def natural(self, layout: Layout) -> TrainingRun:
        keeps_state = not {"resume", "crash"}.isdisjoint(self.wanted) and layout in self.checkpoint_layouts()
        return self.run(Plan(layout, Probes(keeps_state=keeps_state), saves=keeps_state and self.chooses_rows))

    def controlled(self, layout: Layout, plain: bool = False) -> TrainingRun:
        plain = plain and self.has_plain
        keeps_state = "reshard" in self.wanted and layout in self.checkpoint_layouts() and not plain
        probes = Probes(controlled=True, keeps_autocast=self.keeps_autocast, keeps_state=keeps_state)
        return self.run(Plan(layout, probes, plain, saves=keeps_state and self.chooses_rows))

    def checkpoint_layouts(self) -> list[Layout]:
        """For each world size, the layout with the most micro-batches."""
        widest = {layout.ranks: layout for layout in sorted(self.layouts) if layout.machines == 1}
        return [widest[ranks] for ranks in sorted(widest)]

    def has_hung(self) -> bool:
        return any(isinstance(outcome, BrokeDown) and outcome.kind == "hang" for outcome in self.runs.values())

    def has_run(self, layout: Layout) -> bool:
        return any(plan.layout == layout and isinstance(run, TrainingRun) for plan, run in self.runs.items())

    def confirmed(self, plan: Plan, find_fault: Callable[[TrainingRun], Answer]) -> Answer:
        """A fault of a restart counts only if it shows in new processes, as those of a real restart are."""
        run = self.run(plan)
        fault = find_fault(run)
        if fault and run.reused_processes:
            return find_fault(self.run(replace(plan, is_fresh=True)))
        return fault

    def discard_checkpoints(self, run: TrainingRun) -> None:
        for checkpoint in run.checkpoints:
            shutil.rmtree(checkpoint.folder, ignore_errors=True)
