"""Judges the properties that loops and scripts have in common, once the baseline is seen to be fit for it."""

from dataclasses import replace

from conformance.errors import CannotRun, UsageError
from conformance.record import summary
from conformance.record.probes import Probes
from conformance.record.records import RunRecord
from conformance.result import Result, Status

from . import exact
from .driver import BrokeDown, Driver, Plan, TrainingRun
from .layout import ALONE, Layout
from .properties import ranks, reshard, resume, split

_CONTROLLED = ("split", "reshard", "metric")


def judge(driver: Driver, baseline: TrainingRun, result: Result) -> tuple[TrainingRun, dict[Layout, split.Compared]]:
    """Returns the baseline, which may have been run anew, and the layouts that were compared with it."""
    compared = {}
    _leave_out_one_rank_if_refused(driver, result)
    if not driver.can_save():
        _leave_out_checkpoints(driver, result)
    unfit = _why_unfit(baseline.record)
    unsteady = "" if unfit or not baseline.plan.probes.controlled else _why_unsteady(driver, baseline)
    baseline = driver.run(baseline.plan)
    if unfit or unsteady:
        give_up(_CONTROLLED, unfit or unsteady, driver, result)
    if is_due("split", driver, result):
        compared = split.judge(driver, baseline, result)
    if is_due("ranks", driver, result):
        ranks.judge(driver, baseline, result)
    if is_due("resume", driver, result):
        resume.judge(driver, baseline, result)
    if is_due("reshard", driver, result):
        _judge_reshard(driver, baseline, result)
    if unfit and not {"ranks", "resume"}.isdisjoint(driver.wanted):
        unfit = _why_unfit(_natural_baseline(driver).record)  # a model may need its batch statistics to stay finite
        give_up(("ranks", "resume") if unfit else (), unfit, driver, result)
    return baseline, compared


def is_due(name: str, driver: Driver, result: Result) -> bool:
    return name in driver.wanted and name not in result.properties


def give_up(names: tuple[str, ...], reason: str, driver: Driver, result: Result) -> None:
    for name in names:
        if name in driver.wanted and (name not in result.properties or result.properties[name].status != "not checked"):
            result.add(name, "cannot be judged", reason)


def find_baseline(driver: Driver, result: Result) -> TrainingRun:
    """One rank with one micro-batch. It is a controlled run if some property needs one."""
    controlled_error = None
    is_controlled = any(is_due(name, driver, result) for name in _CONTROLLED)
    for keeps_autocast in (False, True) if is_controlled else ():  # some code cannot do without autocast
        driver.keeps_autocast = keeps_autocast
        try:
            return driver.controlled(ALONE, plain=True)
        except BrokeDown as error:
            controlled_error = controlled_error or error
            if error.kind != "error":
                raise CannotRun(f"the baseline cannot train: {error}") from None
            _natural_baseline(driver)
    if controlled_error is not None:
        give_up(_CONTROLLED, f"it raises only in a controlled run, {controlled_error}", driver, result)
    return _natural_baseline(driver)


def _natural_baseline(driver: Driver) -> TrainingRun:
    try:
        return (
            driver.run(Plan(ALONE, Probes(), plain=True))
            if driver.has_plain
            else driver.natural(driver.baseline_layout)
        )
    except BrokeDown as error:
        kind = UsageError if error.kind == "error" else CannotRun
        raise kind(f"the baseline cannot train: {error}") from None


def _leave_out_one_rank_if_refused(driver: Driver, result: Result) -> None:
    """A `build` for a fixed mesh cannot run on one rank, and needn't where there is `plain`."""
    if not driver.has_plain or all(layout.ranks == 1 for layout in driver.layouts):
        return
    try:
        driver.run(Plan(ALONE, updates=1))
    except BrokeDown as error:
        if error.kind == "error" and error.is_at_start:
            driver.layouts = [layout for layout in driver.layouts if layout.ranks > 1]
            result.note(f"one rank is left out, since build raises there: {error.details.splitlines()[0]}")


def _leave_out_checkpoints(driver: Driver, result: Result) -> None:
    names = [name for name in ("resume", "reshard") if name in driver.wanted]
    for name in names:
        status: Status = "cannot be judged" if len(names) == len(driver.wanted) else "not checked"
        result.add(name, status, "the trainer has no save and load. Give it both")
    if names:
        result.note(f"{' and '.join(names)} {'are' if names[1:] else 'is'} left out: the trainer has no save and load")


def _why_unfit(record: RunRecord) -> str:
    """Why no fault could show in this run."""
    start, has_moved = record.facts[0].start | record.update(1).before, False
    for name, one in record.update(1).before.items():
        if one.nans:
            return f"in the baseline, {name} starts with NaN: see that it is initialised, as after to_empty()"
    for number in record.numbers:
        update = record.update(number)
        for name, one in (update.trained | update.listed).items():
            first = start.setdefault(name, one)
            if one.nans or one.infinities > first.infinities:  # an infinity that was always there is a mask
                return f"in the baseline, {name} is not finite after step {number}: try a smaller learning rate"
            has_moved = has_moved or (name not in update.running and not summary.identical(one, first))
    if not has_moved:
        return "the weights do not move, so any loop would pass: look for a rate or a gradient of zero"
    return ""


def _why_unsteady(driver: Driver, baseline: TrainingRun) -> str:
    """The code may keep something in its process, where the next run finds it."""
    while True:
        first = driver.run(baseline.plan)
        try:
            again = driver.run(replace(baseline.plan.probing(keeps_state=False), repetition=1))
        except BrokeDown as error:
            raise CannotRun(f"the baseline trains once, and then breaks down {error}") from None
        difference = exact.first_difference(again.record, first.record)
        if difference is None:
            return ""
        if not driver.isolate():
            return (
                f"two equal runs disagree: {difference}. The global generators are seeded, "
                "so look for a generator of the code's own, or a kernel that is not deterministic"
            )


def _judge_reshard(driver: Driver, baseline: TrainingRun, result: Result) -> None:
    status = result.properties["split"].status if "split" in result.properties else "not checked"
    reshard.judge(driver, baseline, status in ("holds", "not checked"), result)
    if status == "cannot be judged":
        give_up(
            ("reshard",),
            "the load restores the weights, but what follows cannot be judged without split",
            driver,
            result,
        )


def say_what_was_arranged(driver: Driver, result: Result) -> None:
    changes = set()
    for plan, run in driver.runs.items():
        if plan.probes.controlled and isinstance(run, TrainingRun):
            changes |= run.record.facts[0].arranged
            if run.record.facts[0].draws:
                changes.add("random noise has one value for all rows")
    if any(plan.probes.controlled for plan in driver.runs):
        names = [name for name in _CONTROLLED if name in driver.wanted]
        words = "; ".join(["all ranks are seeded alike", *sorted(changes)])
        result.arranged.insert(0, f"for {', '.join(names)}: {words}")
