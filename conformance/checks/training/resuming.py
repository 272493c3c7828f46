"""The properties `resume` and `reshard`: fresh processes that have only the folder go on as the unbroken run does."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.compare import tolerance
from conformance.training.baseline import first_difference

from .differences import distant_difference, exact_difference, natural_cause, other_names
from .layout import Layout
from .report import Report
from .runs import BrokeDown, Plan, Run, Runs


class _Unsteady(Exception):
    """Two equal runs of a layout disagree, so nothing can be demanded of a third."""


@dataclass
class _Checkpoints:
    """An unbroken run of one layout that saves early and late, and the runs that load from it."""

    runs: Runs
    layout: Layout
    folder: Path

    def __post_init__(self) -> None:
        steps = self.runs.steps
        # A lost schedule shows only in the second step after a load, so two steps remain.
        self.early, self.late = min(1, steps - 1), max(min(1, steps - 1), steps - 2)
        self.unbroken = self.runs.unbroken(self.layout)
        self._saved: Run | None = None

    def save(self) -> Run:
        if self._saved is None:
            self._saved = self.runs.train(Plan(self.layout, saves={at: self._at(at) for at in (self.early, self.late)}))
        return self._saved

    def _at(self, name: object) -> Path:
        return self.folder / f"{self.layout.ranks}x{self.layout.micro_batches}-{name}"

    def load_late(self, layout: Layout) -> Run:
        self.save()
        return self.runs.train(Plan(layout, load=(self._at(self.late), self.late), restarted=True))

    def faults(self, thorough: bool) -> Iterator[list[str]]:
        if difference := exact_difference(self.save().course, self.unbroken.course):
            self._require_steady()
            yield [f"with {self.layout}, saving changes the run: {difference}"]
        yield from self._compare(self.load_late(self.layout), f"after a resume from step {self.late}")
        if not thorough:
            return
        folder, again = self._at(self.early), min(self.early + 1, self.runs.steps - 1)
        plan = Plan(self.layout, load=(folder, self.early), saves={again: folder}, restarted=True)
        yield from self._compare(self.runs.train(plan), f"after a resume from step {self.early}")
        second = self.runs.train(Plan(self.layout, load=(folder, again)))
        yield from self._compare(second, f"after a second resume in a row, from step {self.early} and then {again}")

    def loses_generator(self) -> bool:
        saving = Plan(self.layout, saves={self.late: self._at("unseeded")}, seed=None)
        unbroken = self.runs.train(saving)
        resumed = self.runs.train(replace(saving, saves={}, load=(self._at("unseeded"), self.late), restarted=True))
        baseline = self.runs.baseline(self.layout)
        return bool(baseline.deviation(resumed.course, unbroken.course))

    def _compare(self, resumed: Run, when: str) -> Iterator[list[str]]:
        expected, baseline = self.unbroken.course, self.runs.baseline(self.layout)
        if names := other_names(resumed.course, expected):
            yield [f"with {self.layout}, only {when}: {names}"]
        exact = first_difference(resumed.course, expected)
        distant = exact and baseline.deviation(resumed.course)
        if not exact or (not distant and self.layout.ranks > tolerance.MOST_RANKS_WITH_ONE_SUM):
            if resumed.apart and not self.unbroken.apart:
                yield [f"with {self.layout}, only {when}, the processes drift apart: {resumed.apart}"]
            return
        self._require_steady()
        first, done = distant or exact, min(resumed.course) - 1
        size = "" if distant else " (within round-off, but a resume must be exact)"
        cause = "The weights come back, so look at the optimizer's state, the scheduler and the loss scale."
        if done in expected and exact_difference({done: resumed.start}, expected):
            cause = "The weights are wrong as soon as load returns."
        elif first.step > done + 1:
            cause = "The first step after the load is right, so look at the scheduler, and at counts of steps."
        yield [f"with {self.layout}, the run differs only {when}: {first}{size}", cause]

    def _require_steady(self) -> None:
        if difference := exact_difference(self.runs.train(Plan(self.layout)).course, self.unbroken.course):
            raise _Unsteady(f"with {self.layout}, two equal runs disagree: {difference}")


def judge(runs: Runs, layouts: list[Layout], wanted: Collection[str], folder: Path, report: Report) -> None:
    asked = [name for name in ("resume", "reshard") if name in wanted]
    layouts = [layout for layout in layouts if not runs.is_spent(layout)] or [Layout()]
    # For each size the layout with the most micro-batches, and the smallest size of several ranks first.
    widest = sorted({layout.ranks: layout for layout in layouts}.values(), key=lambda one: (one.ranks == 1, one.ranks))
    try:
        if not runs.unbroken(Layout()).can_save:
            reason = "the trainer has no save and load"
            if len(asked) == len(set(wanted)):
                return report.doubt(asked[0], reason)
            return report.remarks.append(f"{' and '.join(asked)} {'are' if asked[1:] else 'is'} left out: {reason}")
        sets = [_Checkpoints(runs, layout, folder) for layout in widest[: max(2, len(widest) - 1)]]
    except BrokeDown as error:
        return report.fault(asked[0], f"it breaks down {error}")
    if "resume" in wanted and not _resume(sets, folder, report):
        return None
    return _reshard(sets, report) if "reshard" in wanted else None


def _resume(sets: list[_Checkpoints], folder: Path, report: Report) -> bool:
    """Returns whether saving and loading return at all."""
    first = sets[0]
    try:
        for one in (one for one in sets if one is first or one.layout.ranks > 1):
            if lines := next(one.faults(thorough=one is first), None):
                report.fault("resume", *_narrowed(one, lines, folder))
                return True
        if first.runs.traits.draws and first.loses_generator():
            report.remarks.append(
                "the checkpoint loses a global random generator: a resume is exact only if each step is seeded. "
                "Save its state, as with torch.get_rng_state(), or seed it from the number of the step"
            )
    except BrokeDown as error:
        report.fault("resume", f"it breaks down {error}")
        return False
    except _Unsteady as error:
        report.doubt("resume", str(error))
    return True


def _narrowed(failing: _Checkpoints, lines: list[str], folder: Path) -> list[str]:
    """The same fault in the smallest layout that shows it."""
    right = ""
    for layout in sorted({Layout(), Layout(failing.layout.ranks, 1)} - {failing.layout}):
        with contextlib.suppress(BrokeDown, _Unsteady):
            (smaller := folder / "smaller").mkdir(exist_ok=True)
            if found := next(_Checkpoints(failing.runs, layout, smaller).faults(thorough=True), None):
                lines = found
                break
            where = "state that each process keeps for itself" if layout.ranks == 1 else "the accumulation's own state"
            right = f"It is exact with {layout}: look at {where}."
    return [*lines, right]


def _reshard(sets: list[_Checkpoints], report: Report) -> None:
    if len(sets) < 2:
        return report.remarks.append("reshard is left out: there is only one world size")
    refusals = []
    for one, other in (pair for near in itertools.pairwise(sets) for pair in (near, near[::-1])):
        move = f"saved with {one.layout} and loaded with {other.layout}"
        try:
            resumed = one.load_late(other.layout)
        except BrokeDown as error:
            if (error.call, error.kind) != ("load", "error"):
                return report.fault("reshard", f"{move}, it breaks down {error}")
            refusals.append(f"{move}: {str(error).splitlines()[0].partition(': ')[2]}")
            continue
        if resumed.apart and not other.unbroken.apart:
            return report.fault("reshard", f"{move}, the processes drift apart: {resumed.apart}")
        if difference := distant_difference(resumed.course, one.runs.baseline(one.layout)):
            if cause := natural_cause(one.runs):
                return report.doubt("reshard", cause)
            echo = "This may be no more than an effect of the above." if report.faults else ""
            return report.fault("reshard", f"{move}, the run differs: {difference}", echo)
    if refusals:
        report.remarks.append(f"reshard: the load refuses another world size, which is no fault: {refusals[0]}")
