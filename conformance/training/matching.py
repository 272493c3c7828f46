"""Decides which of a rank's parameters are the baseline's of the same name.

A rank that trains fewer elements than the baseline may hold flat shards, or number its own layers and experts from 0.
Its parameters count only if `weights()` names them, or if the block that they belong to starts with the right values.
"""

import re
from collections.abc import Callable

from conformance.record import summary
from conformance.record.records import RunRecord, Update, union
from conformance.record.summary import Summaries, Summary

_SAME_START = 1e-9  # of the norm: the sketches of shards add up in another order


def starts_alike(one: Summary, other: Summary) -> bool:
    return summary.distance(one, other) <= _SAME_START * other.norm


def starting_weights(record: RunRecord, rank: int) -> Summaries:
    return record.update(1, rank).before if record.updates else {}


def unmatched_with_baseline(record: RunRecord, baseline: RunRecord) -> list[set[str]]:
    """For each rank, the trained parameters to leave out."""
    expected = starting_weights(baseline, 0)
    wholes = union([starting_weights(record, rank) for rank in record.ranks])

    def is_expected(name: str, start: Summary) -> bool:
        return name in expected and starts_alike(wholes[name] if start.shard else start, expected[name])

    return [_unmatched(record, rank, baseline, is_expected) for rank in record.ranks]


def unmatched_among_ranks(record: RunRecord, baseline: RunRecord) -> list[set[str]]:
    """The same for a natural run, whose weights need not start as the baseline's do."""
    expected = union([starting_weights(baseline, rank) for rank in baseline.ranks])
    starts = [starting_weights(record, rank) for rank in record.ranks]

    def is_expected(name: str, start: Summary) -> bool:
        copies = [one[name] for one in starts if name in one and one[name].shard == start.shard]
        has_shape = name in expected and start.shape == expected[name].shape
        return has_shape and all(summary.identical(start, copy) for copy in copies)

    return [_unmatched(record, rank, baseline, is_expected) for rank in record.ranks]


def _unmatched(
    record: RunRecord, rank: int, baseline: RunRecord, is_expected: Callable[[str, Summary], bool]
) -> set[str]:
    facts = record.facts[rank]
    baseline_has_whole_model = baseline.share_of(0)[1] == len(baseline.ranks)
    trains_whole_model = baseline_has_whole_model and facts.trained_elements >= baseline.facts[0].trained_elements
    if trains_whole_model or not record.updates:
        return set()
    start = starting_weights(record, rank)
    doubtful_blocks = {_block(name) for name, one in start.items() if not is_expected(name, one)}
    unmatched = set()
    for name in record.update(record.updates, rank).trained.keys() - facts.listed_names:
        if name not in start or f"{name}.".startswith(tuple(doubtful_blocks)):
            unmatched.add(name)
    return unmatched


def _block(name: str) -> str:
    """Up to its last number, as in `layers.3.`, or else its module."""
    numbered = re.match(r"(.*\.)?\d+\.", name)
    if numbered:
        return numbered[0]
    return f"{name.rpartition('.')[0] or name}."


def is_model_parallel(record: RunRecord, baseline: RunRecord) -> bool:
    """Whether the ranks seem to hold different parts of one model, each of which needs the same rows."""
    if len(record.ranks) == 1 or not record.updates:
        return False
    if any(facts.computes_on_shards for facts in record.facts):
        return True
    updates, expected = record.by_rank(1), baseline.update(1).listed
    if any(update.listed.keys() != updates[0].listed.keys() for update in updates):
        return True
    if any(name in expected and one.size < expected[name].size for name, one in updates[0].listed.items()):
        return True
    # The later stages of a pipeline get no rows at all.
    return not updates[0].listed and len({bool(update.batches) for update in updates}) > 1


def listed_without_running_buffers(updates: list[Update]) -> list[Summaries]:
    """What must be equal among the ranks. A buffer that a forward updates on any of them may differ."""
    running = set().union(*(update.running for update in updates))
    by_rank = []
    for update in updates:
        by_rank.append({name: one for name, one in update.listed.items() if name not in running})
    return by_rank


def copies_differ(by_rank: list[Summaries], name: str) -> tuple[int, int] | None:
    """The first two ranks that hold the same part of a tensor, and differ in it."""
    holders: dict[tuple[int, ...], int] = {}
    for rank, summaries in enumerate(by_rank):
        if name in summaries:
            first = holders.setdefault(summaries[name].shard, rank)
            if not summary.identical(summaries[name], by_rank[first][name]):
                return first, rank
    return None
