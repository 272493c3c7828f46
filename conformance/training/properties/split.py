"""The property `split`: however a batch is shared out, the gradients, rates and weights are those of one rank."""

from dataclasses import dataclass, replace

from conformance.errors import UsageError
from conformance.record.records import Precision
from conformance.result import Result

from .. import matching, origin, rows, stages
from ..comparison import Comparison, Deviation, common_factor
from ..driver import BrokeDown, Driver, Feed, TrainingRun
from ..layout import ALONE, Layout, counted
from . import by_nature, common


@dataclass
class Compared:
    comparison: Comparison
    deviation: Deviation | None


def judge(driver: Driver, baseline: TrainingRun, result: Result) -> dict[Layout, Compared]:
    """Returns the layouts that could be compared."""
    compared: dict[Layout, Compared] = {}
    for layout in driver.layouts:
        if layout.machines > 1 or (layout == ALONE and not driver.has_plain):
            continue
        try:
            compared[layout] = _compare(driver, baseline, layout, result)
        except common.CannotJudge as reason:
            if reason.args:
                result.add("split", "cannot be judged", str(reason))
        except BrokeDown as error:
            _report_breakdown(driver, error, result)
            if error.kind == "hang":  # each further layout would cost the whole timeout
                break
    wrong = [layout for layout, one in compared.items() if one.deviation]
    if wrong:
        _report_fault(compared, wrong, result)
    elif compared:
        _report_pass(driver, compared, result)
        _compare_under_autocast(driver, baseline, max(compared), result)
        _compare_with_low_draws(compared[max(compared)].comparison, result)
    elif "split" not in result.properties:
        text = "the only layout is the baseline's: give more ranks or micro-batches, or plain"
        result.add("split", "cannot be judged", text)
    return compared


def _report_breakdown(driver: Driver, error: BrokeDown, result: Result) -> None:
    """An exception may come of what a controlled run changes."""
    if error.kind == "error" and not error.is_erratic:
        try:
            driver.natural(error.layout)
        except BrokeDown as natural_error:
            error = natural_error
        else:
            result.add("split", "cannot be judged", f"it raises only in a controlled run, {error}")
            return
    common.report_breakdown("split", error, result)


def _compare(driver: Driver, baseline: TrainingRun, layout: Layout, result: Result) -> Compared:
    run = driver.controlled(layout)
    try:
        compared = _compare_run(driver, baseline, run, result)
    except (common.CannotJudge, UsageError):
        _stop_if_model_parallel(driver, baseline, run, result)
        raise
    if compared.deviation:
        _stop_if_model_parallel(driver, baseline, run, result)
    return compared


def _stop_if_model_parallel(driver: Driver, baseline: TrainingRun, run: TrainingRun, result: Result) -> None:
    if common.report_model_parallelism("split", driver, run.record, baseline.record, result):
        raise common.CannotJudge


def _compare_run(driver: Driver, baseline: TrainingRun, run: TrainingRun, result: Result) -> Compared:
    layout = run.plan.layout
    _require_same_names(driver, run, baseline, result)
    unmatched = matching.unmatched_with_baseline(run.record, baseline.record)
    common.note_unmatched(unmatched, bool(run.record.facts[0].start), result)
    reason = by_nature.other_start(run.record, baseline.record, unmatched)
    if reason:
        raise common.CannotJudge(f"with {layout}, {reason}")
    if driver.chooses_rows:
        compared = _compare_on_the_same_rows(driver, run, baseline, unmatched, result)
    else:
        compared = _compared(driver, run, baseline, driver.updates, unmatched)
    driver.distances[str(layout)] = compared.comparison.distances
    if compared.deviation and layout != ALONE:
        reason = by_nature.cause(driver, compared.comparison, compared.deviation)
        if reason:
            raise common.CannotJudge(reason)
    return compared


def _compared(
    driver: Driver, run: TrainingRun, baseline: TrainingRun, updates: int, unmatched: list[set[str]] | None
) -> Compared:
    comparison = Comparison(driver, run, baseline, updates, found_unmatched=unmatched)
    return Compared(comparison, comparison.first_deviation())


def _compare_on_the_same_rows(
    driver: Driver, run: TrainingRun, baseline: TrainingRun, unmatched: list[set[str]], result: Result
) -> Compared:
    """Two layouts may see different rows and both be right. Then each rank is fed its share of the baseline's."""
    layout, from_loader = run.plan.layout, rows.at_loader(run.record, baseline.record)
    last = rows.full_updates(run.record, baseline.record)
    if last == 0:
        sizes = [len(rows.of_all_ranks(one.record, 1, from_loader)) for one in (run, baseline)]
        raise common.CannotJudge(
            f"with {layout}, update 1 trains on {sizes[0]} rows, and the baseline's on {sizes[1]}. See that {{batch}} "
            "is the rows of one micro-batch on one rank, and that {micro_batches} counts those of an update"
        )
    same = rows.same_updates(run.record, baseline.record, last)
    if same == last:
        return _compared(driver, run, baseline, last, unmatched)

    def fed(one: TrainingRun, shuffles_rows: bool) -> Compared | None:
        feed = Feed(baseline.record.folder, one.record.folder, from_loader)
        plan = replace(one.plan.probing(keeps_state=False), feed=feed, shuffles_rows=shuffles_rows, updates=last)
        fed_run = driver.attempt(plan)
        if fed_run is None:
            return None
        updates = min(last, fed_run.record.updates)
        return _compared(driver, fed_run, baseline, updates, None if shuffles_rows else unmatched)

    compared = fed(run, shuffles_rows=False)
    # A fault counts only once feeding is seen to work: fed its own rows in another order, the baseline must not change.
    control = fed(baseline, shuffles_rows=True) if compared and compared.deviation else compared
    if compared and control and not control.deviation:
        place = "loader" if from_loader else "model"
        _arrange(f"where a layout saw other rows than the baseline, it was fed the baseline's at the {place}", result)
        return compared
    reason = "sees other rows than the baseline, and feeding it does not work, as when the targets pass by the model"
    if same == 0:
        raise common.CannotJudge(f"with {layout}, it {reason}. Let a DataLoader yield the batches")
    result.note(f"from update {same + 1} on, {layout} {reason}: split ends there")
    return _compared(driver, run, baseline, same, unmatched)


def _arrange(text: str, result: Result) -> None:
    if text not in result.arranged:
        result.arranged.append(text)


def _require_same_names(driver: Driver, run: TrainingRun, baseline: TrainingRun, result: Result) -> None:
    """`plain` may list less than `build`, which has a moving average perhaps."""
    last = min(run.record.updates, baseline.record.updates)
    found = {name: one.shape for update in run.record.by_rank(last) for name, one in update.listed.items()}
    wanted = {name: one.shape for name, one in baseline.record.update(last).listed.items()}
    lacking, further = wanted.keys() - found.keys(), found.keys() - wanted.keys()
    if lacking and driver.has_plain:
        raise UsageError(
            f"plain lists the weight {min(lacking)!r}, and build only {list(found)[:5]}: use the same names"
        )
    if lacking:
        raise common.CannotJudge(
            f"with {run.plan.layout}, weights() lacks {min(lacking)!r} and lists {list(found)[:3]}: "
            "use the same names in every layout"
        )
    if further:
        result.note(f"the baseline does not list {min(further)}, so that is not compared with it")
    for name, shape in wanted.items():
        if run.record.facts[0].data_share is not None and found[name] != shape:
            raise common.CannotJudge(
                f"weights() has only a part of {name} on a rank: list it as a DTensor, or gather it"
            )


def _report_pass(driver: Driver, compared: dict[Layout, Compared], result: Result) -> None:
    comparisons = [one.comparison for one in compared.values()]
    has_gradients = any(one.compared[stages.GRADIENT] for one in comparisons)
    if not driver.gives_different_rows(list(compared)):
        result.add("split", "cannot be judged", common.SAME_ROWS)
    for one in comparisons:
        is_coarse = one.round_off.precision != Precision()
        sees_gradients = bool(one.compared[stages.GRADIENT]) and one.tells_half(stages.GRADIENT)
        if not one.tells_half(stages.WEIGHTS) and not (sees_gradients and (is_coarse or driver.chooses_rows)):
            reason = "the updates are so close to round-off that half of one would pass: raise the rate"
            result.add("split", "cannot be judged", f"with {one.found.plan.layout}, {reason}")
        if one.round_off.precision.gradient != "float32":
            coarsest = one.round_off.precision.gradient
            _arrange(f"the tolerance is that of {coarsest}, in which it computes or reduces even so", result)
    what = "gradients, rates and weights" if has_gradients else "weights"
    updates = counted(min(one.updates for one in comparisons), "update")
    result.add("split", "holds", f"in {counted(len(compared), 'layout')}, the {what} of {updates} are the baseline's")


def _compare_under_autocast(driver: Driver, baseline: TrainingRun, layout: Layout, result: Result) -> None:
    """Only `plain` can show a fault that comes with autocast, such as a loss scale that is never removed."""
    run = driver.controlled(layout)
    if not driver.has_plain or "autocast is off" not in run.record.facts[0].arranged:
        return
    try:
        found, expected = (driver.run(one.plan.probing(keeps_autocast=True)) for one in (run, baseline))
        unmatched = matching.unmatched_with_baseline(found.record, expected.record)
        compared = _compared(driver, found, expected, min(2, driver.updates), unmatched)
    except BrokeDown as error:
        common.report_breakdown("split", error, result)
        return
    if compared.deviation and not by_nature.cause(driver, compared.comparison, compared.deviation):
        text = f"with {layout} and autocast on, {compared.deviation}\nIt is right with autocast off."
        result.add("split", "fails", text, compared.deviation.stage)


def _compare_with_low_draws(passed: Comparison, result: Result) -> None:
    """With the usual fixed draws, a branch such as `if random.random() < 0.1` is never taken."""
    driver, updates = passed.driver, min(2, passed.updates)
    if not any(draw.shape == () for draw in passed.expected.record.facts[0].draws):
        return
    runs = []
    for run in (passed.found, passed.expected):
        try:
            runs.append(driver.run(replace(run.plan.probing(low_draws=True, keeps_state=False), updates=updates)))
        except BrokeDown as error:
            if error.kind == "crash":
                common.report_breakdown("split", error, result)
            return  # all rare branches at once, as when every layer is dropped, may be more than the code allows for
    compared = _compared(driver, runs[0], runs[1], updates, passed.found_unmatched)
    if compared.deviation and not by_nature.cause(driver, compared.comparison, compared.deviation):
        found = origin.find(compared.comparison, compared.deviation)
        lines = [
            f"with {passed.found.plan.layout}, {compared.deviation}",
            found.sentence,
            "It is wrong only when a random number is small: look at a branch that is taken by chance.",
        ]
        result.add("split", "fails", "\n".join(filter(None, lines)), compared.deviation.stage, found.name)


def _report_fault(compared: dict[Layout, Compared], wrong: list[Layout], result: Result) -> None:
    first = compared[wrong[0]]
    assert first.deviation is not None
    found = origin.find(first.comparison, first.deviation)
    lines = [f"with {wrong[0]}, {first.deviation}", found.sentence, _by_layout(compared, wrong, first.deviation)]
    if first.deviation.number > 1 and first.deviation.stage in (stages.UNCLIPPED, stages.GRADIENT):
        lines.append("The updates before are right: look at what carries over, such as gradients that are not cleared.")
    earlier = result.properties.pop("split", None)
    if earlier is not None and earlier.status == "fails":
        lines.append(f"Also, {earlier.text}")
    result.add("split", "fails", "\n".join(filter(None, lines)), first.deviation.stage, found.name)


def _by_layout(compared: dict[Layout, Compared], wrong: list[Layout], deviation: Deviation) -> str:
    """Narrows the cause by which layouts are right."""
    if wrong[0] == ALONE:
        return "Nothing is shared out there, so the step itself differs from plain's."
    right = [layout for layout in compared if layout not in wrong]
    on_ranks = [layout for layout in compared if layout.micro_batches == 1 and layout.ranks > 1]
    in_turn = [layout for layout in compared if layout.ranks == 1 and layout.micro_batches > 1]
    ranks_wrong = [layout for layout in on_ranks if layout in wrong]
    turns_wrong = [layout for layout in in_turn if layout in wrong]
    if ranks_wrong and turns_wrong:
        text = f"It is wrong with {turns_wrong[0]}, and also with {ranks_wrong[0]}."
        return f"{text} {_by_pieces(compared[turns_wrong[0]], compared[ranks_wrong[0]], deviation)}".rstrip()
    if turns_wrong and on_ranks:
        return f"It is wrong with {turns_wrong[0]}, right with {on_ranks[0]}: look at the accumulation."
    if ranks_wrong and right:
        return f"It is wrong with {ranks_wrong[0]}, right with {right[0]}: look at what passes between processes."
    if in_turn and on_ranks and right:
        return f"It is right with {in_turn[0]} and with {on_ranks[0]}: look at where accumulation and reduction meet."
    return ""


def _by_pieces(in_turn: Compared, on_ranks: Compared, deviation: Deviation) -> str:
    """Two layouts that cut the batch alike, and agree with each other, lack what only the whole batch has."""
    one, other = in_turn.comparison, on_ranks.comparison
    factor = common_factor(list(deviation.factors.values()))
    if one.found.plan.layout.pieces != other.found.plan.layout.pieces or (factor and abs(factor - 1) > 0.3):
        return ""
    if not one.driver.chooses_rows:
        between = Comparison(
            one.driver, other.found, one.found, deviation.number, found_unmatched=other.found_unmatched
        )
        if between.first_deviation() is not None:
            return ""
    remedy = "--only for each of the other properties" if one.driver.chooses_rows else 'only=("ranks", "resume")'
    return (
        "Either the pieces have unequal weight, as in a mean of means over unequal numbers of tokens, or the loss "
        f"couples rows, as a contrastive or load-balancing one does. If that is meant, pass {remedy}."
    )
