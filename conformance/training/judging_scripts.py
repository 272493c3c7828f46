"""Judges a script: the properties that loops have too, and then its own."""

from conformance.errors import UsageError
from conformance.result import Result

from . import judging, rows
from .driver import BrokeDown, TrainingRun
from .layout import ALONE, Layout, counted
from .properties import crash, data, metric, split
from .scripts.driver import ScriptDriver


def judge(driver: ScriptDriver, metrics: list[str], result: Result) -> None:
    _find_layouts_that_run(driver, result)
    baseline = judging.find_baseline(driver, result)
    if baseline.plan.probes.controlled:
        _require_batch_size(driver, baseline)
        if "metric" in driver.wanted:
            metric.require_printed(driver, baseline, metrics)
    baseline, compared = judging.judge(driver, baseline, result)
    if judging.is_due("data", driver, result):
        data.judge(driver, result)
    if judging.is_due("crash", driver, result):
        crash.judge(driver, result)
    if judging.is_due("metric", driver, result):
        if "split" not in driver.wanted:
            compared = split.judge(driver, baseline, Result())
        metric.judge(driver, baseline, compared, metrics, result)
    judging.say_what_was_arranged(driver, result)
    for run in driver.runs.values():
        if isinstance(run, TrainingRun):
            for words in sorted(run.record.facts[0].redirected - set(result.arranged)):
                result.arranged.append(words)
    if outside := driver.saved_outside():
        result.note(
            f"the script left {counted(len(outside), 'file')} outside the scratch folder, such as {outside[0]}. "
            "A later run may load what a check has saved: remove it, and give the script {folder} for its output"
        )


def _find_layouts_that_run(driver: ScriptDriver, result: Result) -> None:
    """A script may insist on several ranks, or on one machine."""
    several = [layout for layout in driver.layouts if layout.ranks > 1]
    error = _breakdown(driver, ALONE)
    if error is not None and (error.kind != "error" or not several):
        raise UsageError(f"the script cannot run: {error}")
    if error is not None:
        on_several = _breakdown(driver, several[0])
        if on_several is not None:  # a model-parallel script is not meant for one rank, so its error there says little
            raise UsageError(f"the script cannot run: {on_several if driver.command.model_parallel > 1 else error}")
        driver.show_devices(several[0].ranks)
        error = _breakdown(driver, ALONE)
        if error is None:
            result.arranged.append(f"it asks for several devices, so one rank too is shown {several[0].ranks}")
        else:
            driver.layouts, driver.baseline_layout = several, several[0]
            judging.give_up(("split", "reshard", "metric"), "the script does not run on one rank", driver, result)
            result.note(f"the script does not run on one rank: {error.details.splitlines()[0]}")
    for layout in several:
        if layout.machines == 1:
            continue
        if {"ranks", "data"}.isdisjoint(driver.wanted) or not _runs(driver, several[0]):
            driver.layouts.remove(layout)
            continue
        error = _breakdown(driver, layout)
        if error is not None and error.kind == "error" and error.is_at_start:
            driver.layouts.remove(layout)
            cause = error.details.splitlines()[0]
            result.note(f"it does not start as if on two machines, so LOCAL_RANK was always RANK: {cause}")


def _breakdown(driver: ScriptDriver, layout: Layout) -> BrokeDown | None:
    try:
        driver.natural(layout)
    except BrokeDown as error:
        return error
    return None


def _runs(driver: ScriptDriver, layout: Layout) -> bool:
    return _breakdown(driver, layout) is None


def _require_batch_size(driver: ScriptDriver, baseline: TrainingRun) -> None:
    """A script that gets the same rows whatever it is told has not heard `{batch}`."""
    others = [layout for layout in driver.layouts if driver.command.shares(layout) * layout.micro_batches > 1]
    if not others or not _runs(driver, others[0]):
        return
    record, layout = driver.natural(others[0]).record, others[0]
    from_loader = rows.at_loader(record, baseline.record)
    whole = len(rows.of_all_ranks(baseline.record, 1, from_loader))
    piece = len(rows.samples(record.update(1), from_loader)) / layout.micro_batches
    if whole and piece == whole:
        rows_asked = driver.command.global_batch
        fewer = rows_asked // (driver.command.shares(layout) * layout.micro_batches)
        raise UsageError(
            f"the script ignores {{batch}}: given {rows_asked} or {fewer}, a micro-batch has {whole} rows. "
            "Pass it to the option that sets the batch size of one rank"
        )
