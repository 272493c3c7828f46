"""What still depends on the split in a controlled run. A difference that it can explain is no fault."""

from dataclasses import replace

from conformance.record import summary
from conformance.record.records import RunRecord, union

from .. import exact, matching, stages
from ..comparison import Comparison, Deviation
from ..driver import Driver
from ..layout import ALONE

_REMEDY = "Turn that off for this check, or leave split and reshard out"


def other_start(record: RunRecord, baseline: RunRecord, unmatched: list[set[str]]) -> str:
    """The ranks are seeded alike, so their weights can start otherwise only by how they are made."""
    by_rank = []
    for rank, left_out in zip(record.ranks, unmatched, strict=True):
        by_rank.append({k: one for k, one in matching.starting_weights(record, rank).items() if k not in left_out})
    found, expected = union(by_rank), matching.starting_weights(baseline, 0)
    if not found:
        found, expected = union([facts.start for facts in record.facts]), baseline.facts[0].start
    for name, one in expected.items():
        if name not in found or found[name].shape != one.shape or found[name].dtype != one.dtype:
            continue
        if not matching.starts_alike(found[name], one):
            difference = summary.describe_difference(name, found[name], one)
            return f"the starting weights are not the baseline's: {difference}. Make them alike in every layout"
    return ""


def cause(driver: Driver, comparison: Comparison, deviation: Deviation) -> str:
    found, expected = comparison.found.record, comparison.expected.record
    reason = (
        _other_draws(found, expected)
        or _own_generator(driver, comparison)
        or _unknown_draw(found, deviation.number - comparison.done)
    )
    reason = reason or _running_buffer(driver, comparison) or _order_of_rows(driver, comparison, deviation)
    if reason:
        return f"{reason}, which depends on the split by nature. {_REMEDY}"
    if "float16" in vars(comparison.round_off.precision).values() and _one_skips(comparison, deviation.number):
        return (
            f"with {comparison.found.plan.layout}, update {deviation.number} is skipped in only one of this run and "
            "the baseline. Whether a gradient overflows float16 depends on the split: start with a smaller loss scale"
        )
    return ""


def _other_draws(found: RunRecord, expected: RunRecord) -> str:
    """A draw that had one shape in both runs gave the same numbers."""
    expected_draws = set().union(*(facts.draws for facts in expected.facts))
    for draw in sorted(set().union(*(facts.draws for facts in found.facts)) - expected_draws):
        if any(one.kind == draw.kind and one.line == draw.line for one in expected_draws):
            mixup = ", as mixup does" if "perm" in draw.kind else ""
            return f"the step draws {draw.kind} over its rows ({draw.line}){mixup}"
    return ""


def _own_generator(driver: Driver, comparison: Comparison) -> str:
    """One that only chooses what to log changes no weight, and excuses nothing."""
    for run in (comparison.found, comparison.expected):
        classes = set().union(*(facts.own_generators for facts in run.record.facts))
        if not classes:
            continue
        shifted = driver.attempt(run.plan.probing(shifts_own_generators=True, keeps_state=False))
        if shifted is None or exact.first_difference(shifted.record, run.record):
            return f"the step draws from a {min(classes)} of its own"
    return ""


def _unknown_draw(found: RunRecord, number: int) -> str:
    """The draws that a controlled run fixes leave the generators where they were."""
    if any(update.generators_drawn_from("forward", "backward") for update in found.by_rank(number)):
        return "the forward draws random numbers in a way that cannot be made equal for all rows, as RReLU does"
    return ""


def _running_buffer(driver: Driver, comparison: Comparison) -> str:
    """A buffer that only counts or averages changes no gradient, and excuses nothing."""
    expected = comparison.expected
    names = expected.record.facts[0].running_buffers
    if not names:
        return ""
    frozen = driver.run(expected.plan.probing(freezes_buffers=True, keeps_state=False)).record
    for number in frozen.numbers:
        if exact.tensors_differ(frozen.update(number).trained, expected.record.update(number).trained):
            name = min(names)
            spectral = ", as spectral_norm does" if name.endswith(("_u", "_v")) else ""
            return f"each forward updates the buffer {name} and computes with it{spectral}"
    return ""


def _order_of_rows(driver: Driver, comparison: Comparison, deviation: Deviation) -> str:
    """What depends on a row's place in the batch, or on its neighbours, cannot survive a split."""
    expected = comparison.expected
    plan = driver.shuffled(expected) if expected.plan.layout == ALONE else None
    shuffled = plan and driver.attempt(replace(plan, updates=deviation.number))
    if not shuffled or shuffled.record.updates < deviation.number:
        return ""
    if Comparison(driver, shuffled, expected, deviation.number).first_deviation() is None:
        return ""
    return "the step treats a row by its place in the batch, as mixup does"


def _one_skips(comparison: Comparison, number: int) -> bool:
    skips = []
    for record, own in ((comparison.found.record, number - comparison.done), (comparison.expected.record, number)):
        before = record.facts[0].start if own == 1 else stages.whole_update(record, own - 1).tensors[stages.WEIGHTS]
        update = record.update(own)
        has_overflow = any(one.infinities or one.nans for one in (update.unclipped | update.gradients).values())
        skips.append(has_overflow or (not update.gradients and not exact.tensors_differ(update.listed, before)))
    return skips[0] != skips[1]
