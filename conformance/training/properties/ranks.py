"""The property `ranks`: in a natural run, all copies of a weight stay equal to the bit."""

import itertools

from conformance.record import summary
from conformance.record.records import RunRecord, Update, hyperparameters
from conformance.record.summary import Summaries
from conformance.result import Result, Status

from .. import exact, matching
from ..driver import BrokeDown, Driver, TrainingRun
from ..layout import counted
from . import common


def judge(driver: Driver, baseline: TrainingRun, result: Result) -> None:
    layouts = [layout for layout in driver.layouts if layout.ranks > 1]
    if not layouts:
        status: Status = "cannot be judged" if list(driver.wanted) == ["ranks"] else "not checked"
        result.add("ranks", status, "no layout has several ranks. Give a world size above 1")
        return
    finished = []
    for layout in layouts:
        if driver.has_hung() and not driver.has_run(layout):
            result.add("ranks", "cannot be judged", f"{layout} was not tried, after another run had hung")
            continue
        try:
            record = driver.natural(layout).record
        except BrokeDown as error:
            common.report_breakdown("ranks", error, result)
            continue
        finished.append(layout)
        stage, text = first_fault(record, baseline.record)
        if text and common.report_model_parallelism("ranks", driver, record, baseline.record, result):
            continue
        if text:
            result.add("ranks", "fails", f"with {layout}, {text}", stage)
            return
        _note_unmatched(record, baseline.record, result)
    if finished and not driver.gives_different_rows(finished):
        result.add("ranks", "cannot be judged", common.SAME_ROWS)
    elif finished:
        sizes = common.listed(sorted({layout.ranks for layout in finished}))
        result.add("ranks", "holds", f"on {sizes} ranks, all copies are equal to the bit after each update")


def first_fault(record: RunRecord, baseline: RunRecord, unmatched: list[set[str]] | None = None) -> tuple[str, str]:
    """The first stage in which two ranks differ, and the words for it. Both are empty if the weights stay equal."""
    if unmatched is None:
        unmatched = matching.unmatched_among_ranks(record, baseline)
    for number in record.numbers:
        updates = record.by_rank(number)
        text = _masks_differ(record, updates)
        if text:
            return "generators", f"update {number}: {text}"
        rates = {name: hyperparameters(options) for name, options in updates[0].rates.items()}
        for rank, update in enumerate(updates):
            text = exact.rates_differ(update.rates, rates)
            if text:
                return "rates", f"update {number}, rank {rank} against rank 0: {text}\nLook at who steps the scheduler."
        if not any(update.is_final for update in updates):
            stage, text = _weights_differ(updates, unmatched, baseline.facts[0].ties, number)
            if text:
                return stage, text
    counts = [facts.updates for facts in record.facts]
    if len(set(counts)) > 1:
        most, least = counts.index(max(counts)), counts.index(min(counts))
        return "updates", f"rank {most} takes {counted(max(counts), 'update')}, and rank {least} takes {min(counts)}"
    return "", ""


def _weights_differ(
    updates: list[Update], unmatched: list[set[str]], ties: dict[str, str], number: int
) -> tuple[str, str]:
    listed = [_kept(one, set(), ties) for one in matching.listed_without_running_buffers(updates)]
    trained = [_kept(update.trained, left_out, ties) for update, left_out in zip(updates, unmatched, strict=True)]
    for by_rank in (trained, listed):
        for name in dict.fromkeys(itertools.chain(*by_rank)):
            ranks = matching.copies_differ(by_rank, name)
            if ranks is None:
                continue
            first, other = ranks
            difference = summary.describe_difference(name, by_rank[other][name], by_rank[first][name])
            stage, hint = _cause(updates, name, number)
            return stage, f"they drift apart: update {number}, rank {other} against rank {first}: {difference}\n{hint}"
    return "", ""


def _kept(summaries: Summaries, left_out: set[str], ties: dict[str, str]) -> Summaries:
    """The stages of a pipeline may each hold a tied weight under one of its names."""
    kept = {}
    for name, one in summaries.items():
        if name not in left_out:
            first = ties.get(name, name)
            kept[name if first in summaries else first] = one
    return kept


def _cause(updates: list[Update], name: str, number: int) -> tuple[str, str]:
    if number == 1 and matching.copies_differ([update.before for update in updates], name):
        return (
            "start",
            f"{name} differs from the start: broadcast rank 0's weights, or seed all ranks alike to make them.",
        )
    if not any(name in update.trained for update in updates):
        return "weights", "No optimizer trains it, so look at how each rank makes and updates it."
    if matching.copies_differ([update.unclipped for update in updates], name):
        return "gradient", "Its gradient differs before it is clipped, so look at the reduction."
    if matching.copies_differ([update.gradients for update in updates], name):
        if name in updates[0].unclipped:
            return "gradient", "Its gradient is equal until it is clipped, so each rank has a norm of its own."
        return "gradient", "Its gradient differs: it is not reduced, or each rank changes it afterwards."
    return (
        "weights",
        "Look at the optimizer's state, at what follows its step, and at whether a tied weight is reduced.",
    )


def _masks_differ(record: RunRecord, updates: list[Update]) -> str:
    """Ranks that share their rows compute one function, so dropout must do the same to an activation that all have."""
    first_seen: dict[tuple[int, bytes], tuple[int, list[bytes]]] = {}
    for rank, update in enumerate(updates):
        for mask in update.masks:
            results = [one.random for one in update.masks if one.tensor == mask.tensor]
            first, expected = first_seen.setdefault((record.share_of(rank)[0], mask.tensor), (rank, results))
            if results != expected:
                return (
                    f"ranks {first} and {rank} share their rows, and drop different elements of the same activation "
                    f"({mask.line})\nSeed the ranks of one data_share alike."
                )
    return ""


def _note_unmatched(record: RunRecord, baseline: RunRecord, result: Result) -> None:
    if not record.facts[0].start:  # else `weights()` has the whole
        common.note_unmatched(matching.unmatched_among_ranks(record, baseline), False, result)
