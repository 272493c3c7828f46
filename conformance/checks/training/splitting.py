"""The properties `split` and `ranks`: however a batch is shared out, all ranks get the baseline's weights."""

from collections.abc import Collection

import torch

from conformance.errors import UsageError
from conformance.training.baseline import Course, Deviation

from .differences import natural_cause, one_skips, other_names, update_factor
from .layout import ALONE, Layout
from .report import Report
from .runs import BrokeDown, Run, Runs

_SAME_ROWS = "all pieces of the batch are equal, so a loop that shares nothing would pass. Give it different rows"
_OVERFLOW = (
    "step {} is skipped in only one of this run and the baseline. Whether a gradient overflows float16 depends on the "
    "split by nature: start with a smaller loss scale"
)


def judge(runs: Runs, layouts: list[Layout], wanted: Collection[str], report: Report) -> None:
    asked = "split" if "split" in wanted else "ranks"
    layouts = sorted({ALONE, *layouts} if runs.has_plain else set(layouts) - {ALONE})
    finished: dict[Layout, Run] = {}
    for layout in (layout for layout in layouts if asked == "split" or layout.ranks > 1):
        try:
            finished[layout] = runs.unbroken(layout)
        except BrokeDown as error:
            report.fault(asked, f"it breaks down {error}")
            if error.kind == "hang":  # each further layout would cost the whole timeout
                break
    broke = asked in report.faults
    if "split" in wanted and (finished or not broke):
        _split(runs, finished, report)
    if "ranks" in wanted:
        _ranks(runs, {layout: run for layout, run in finished.items() if layout.ranks > 1}, wanted, broke, report)


def _ranks(runs: Runs, finished: dict[Layout, Run], wanted: Collection[str], broke: bool, report: Report) -> None:
    for layout, run in finished.items():
        if run.apart:
            cause = "Some gradient or state is not shared, or each rank decides something from its own data."
            return report.fault("ranks", f"with {layout}, they drift apart: {run.apart}", cause)
    if not finished and not broke:
        reason = "no layout has several ranks"
        report.remarks.append(f"ranks is left out: {reason}") if "split" in wanted else report.doubt("ranks", reason)
    elif finished and not _pieces_differ(runs, [layout.ranks for layout in finished]):
        report.doubt("ranks", _SAME_ROWS)


def _pieces_differ(runs: Runs, counts: list[int]) -> bool:
    return any(batch.tells_pieces_apart(count) for batch in runs.batches.values() for count in counts)


def _split(runs: Runs, finished: dict[Layout, Run], report: Report) -> None:
    if not finished:
        return report.doubt("split", "the only layout is the baseline's: give more ranks or micro-batches, or plain")
    baseline = runs.baseline(ALONE, True)
    courses = {layout: _as_listed(run.course, baseline.course, runs, report) for layout, run in finished.items()}
    found = {
        layout: other_names(course, baseline.course) or baseline.deviation(course) for layout, course in courses.items()
    }
    wrong = [layout for layout in found if found[layout]]
    if not wrong:
        if not _pieces_differ(runs, [layout.pieces for layout in finished]) and set(finished) != {ALONE}:
            report.doubt("split", _SAME_ROWS)
        elif not baseline.tells_half_an_update():
            report.doubt("split", "the updates are so close to round-off that half of one would pass: raise the rate")
        return
    if wrong[0] != ALONE and (cause := natural_cause(runs)):
        return report.doubt("split", cause)
    layout, first = wrong[0], found[wrong[0]]
    lines = [f"with {layout}, the weights are not the baseline's: {first}", _by_layout(wrong, list(found))]
    if isinstance(first, Deviation):
        course = {0: baseline.course[0] | finished[layout].start} | courses[layout]
        if torch.float16 in runs.traits.dtypes and layout != ALONE and one_skips(course, baseline.course, first.step):
            return report.doubt("split", f"with {layout}, {_OVERFLOW.format(first.step)}")
        lines.append(_by_update(course, baseline.course, first))
    report.faults["split"] = [*filter(None, lines), *(f"Also, {line}" for line in report.faults.get("split", ()))]


def _as_listed(course: Course, baseline: Course, runs: Runs, report: Report) -> Course:
    """`plain` may list less than `build`, which has a moving average perhaps."""
    if not runs.has_plain:
        return course
    last, wanted = course[runs.steps].keys(), baseline[runs.steps].keys()
    if lacking := wanted - last:
        raise UsageError(
            f"plain lists the weight {min(lacking)!r}, and build only {list(last)[:5]}: use the same names"
        )
    remark = f"plain does not list {min(last - wanted, default='')}, so it is not compared with the baseline"
    if last - wanted and remark not in report.remarks:
        report.remarks.append(remark)
    return {
        step: {name: weights[name] for name in weights if name in baseline[step]} for step, weights in course.items()
    }


def _by_layout(wrong: list[Layout], tried: list[Layout]) -> str:
    """Narrows the cause by which layouts are right."""
    first, right = wrong[0], [layout for layout in tried if layout not in wrong]
    if first == ALONE:
        return "Nothing is shared out there, so the step itself differs from plain's."
    on_ranks = [layout for layout in tried if layout.micro_batches == 1 and layout.ranks > 1]
    in_turn = [layout for layout in tried if layout.ranks == 1 and layout.micro_batches > 1]
    ranks_wrong, turns_wrong = ([layout for layout in kind if layout in wrong] for kind in (on_ranks, in_turn))
    if ranks_wrong and turns_wrong:
        cause = "look at how much each piece weighs, as in a mean of means over unequal numbers of tokens"
        return f"It is wrong with {turns_wrong[0]}, and also with {ranks_wrong[0]}: {cause}."
    if turns_wrong and on_ranks:
        return f"It is wrong with {turns_wrong[0]}, right with {on_ranks[0]}: look at the accumulation."
    if ranks_wrong and right:
        return f"It is wrong with {ranks_wrong[0]}, right with {right[0]}: look at what passes between processes."
    if in_turn and on_ranks and right:
        return f"It is right with {in_turn[0]} and with {on_ranks[0]}: look at where accumulation and reduction meet."
    return ""


def _by_update(course: Course, baseline: Course, first: Deviation) -> str:
    sentences = []
    if (factor := update_factor(course, baseline, first.step)) is not None:
        cause = "a sum in place of a mean" if factor > 1 else "a division too many, or a lost share"
        size = f"{factor:.1f}" if abs(factor) >= 1 and abs(factor - round(factor, 1)) < 0.005 else f"{factor:.3g}"
        sentences.append(f"The update is {size} times the baseline's, as from {cause}, or another rate.")
    if first.step > 1:
        sentences.append("The steps before are right: look at what carries over, such as the scheduler and gradients.")
    return " ".join(sentences)
