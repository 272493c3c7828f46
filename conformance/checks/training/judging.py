"""The controls, and the order in which the properties are judged."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from conformance.errors import CannotRun, UsageError
from conformance.training.baseline import identical

from . import resuming, splitting
from .differences import exact_difference
from .layout import ALONE, Layout
from .report import Report
from .runs import BrokeDown, Plan, Runs


def judge(
    runs: Runs, batch: Callable[[int], Any], layouts: list[Layout], wanted: Collection[str], folder: Path
) -> Report:
    report = Report()
    runs.draw_batches(batch)
    layouts = _dividing(runs, layouts, report)
    try:
        _controls(runs)
    except BrokeDown as error:
        raise (UsageError if error.kind == "error" else CannotRun)(f"the baseline cannot train: {error}") from None
    if {"split", "ranks"} & set(wanted):
        splitting.judge(runs, layouts, wanted, report)
    if {"resume", "reshard"} & set(wanted):
        resuming.judge(runs, layouts, wanted, folder, report)
    return report


def _dividing(runs: Runs, layouts: list[Layout], report: Report) -> list[Layout]:
    rows = sorted({batch.rows for batch in runs.batches.values()})
    fitting = [layout for layout in layouts if all(count % layout.pieces == 0 for count in rows)]
    size = f"a batch of {' or '.join(map(str, rows))} rows"
    if not any(layout.ranks > 1 for layout in fitting) and any(layout.ranks > 1 for layout in layouts):
        least = min(layout for layout in layouts if layout.ranks > 1)
        raise UsageError(f"{size} cannot be cut for any layout on several ranks: give it a multiple of {least.pieces}")
    if not fitting:
        raise UsageError(f"{size} cannot be cut into {layouts[0].pieces} equal pieces: give it a multiple of that")
    if left_out := [str(layout) for layout in layouts if layout not in fitting]:
        report.remarks.append(
            f"{size} cannot be cut into equal pieces for these, which are left out: {'; '.join(left_out)}"
        )
    return fitting


def _controls(runs: Runs) -> None:
    course = runs.baseline(ALONE, True).course
    if not course[1]:
        raise UsageError("weights() returned no tensor: it must list what training changes")
    for step, weights in course.items():
        for name, value in weights.items():
            # An infinity that never changes is a mask.
            if not value.isfinite().all() and (value.isnan().any() or not identical(value, course[0].get(name, value))):
                raise CannotRun(f"in the baseline, {name} is not finite after step {step}: try a smaller learning rate")

    def unsteady() -> str:
        return exact_difference(runs.train(Plan(ALONE, plain=True)).course, course)

    if unsteady():
        runs.isolate()
        if difference := unsteady():
            raise CannotRun(
                f"two equal runs disagree: {difference}. The global generators are seeded, "
                "so look for a generator of the loop's own, or a kernel that is not deterministic"
            )
    if all(
        identical(value, course[0].get(name, value)) for weights in course.values() for name, value in weights.items()
    ):
        raise CannotRun("the weights do not move, so any loop would pass: see that step() updates what weights() lists")
