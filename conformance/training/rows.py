"""The samples that a script's updates trained on, as its loaders yielded them or as its model got them."""

from collections import Counter
from typing import Any

from conformance.record.records import RunRecord, Sample, Update


def at_loader(*records: RunRecord) -> bool:
    """Whether the loaders tell which rows each rank trained on, in all of these runs."""
    return all(map(_at_loader, records))


def _at_loader(record: RunRecord) -> bool:
    if not record.updates:
        return True
    updates = [record.update(1, rank) for rank in record.first_of_each_share()]
    loaded = [samples(update, True) for update in updates]
    if not all(loaded):
        return False  # there is no loader, or one rank loads for all
    is_cut_later = len(updates) > 1 and len(updates[0].model_rows) * len(updates) == len(loaded[0])
    return not (is_cut_later and all(one == loaded[0] for one in loaded))


def samples(update: Update, from_loader: bool) -> list[Sample]:
    if not from_loader:
        return [Sample(row) for row in update.model_rows]
    return [sample for batch in update.batches for sample in batch.samples]


def of_all_ranks(record: RunRecord, number: int, from_loader: bool) -> list[Sample]:
    found = []
    for rank in record.first_of_each_share():
        found += samples(record.update(number, rank), from_loader)
    return found


def identity(sample: Sample) -> Any:
    """An augmentation changes the content, and not the index."""
    return sample.content if sample.index is None else sample.index


def contents(record: RunRecord, number: int, from_loader: bool) -> Counter[bytes]:
    return Counter(sample.content for sample in of_all_ranks(record, number, from_loader))


def full_updates(one: RunRecord, other: RunRecord, done: int = 0) -> int:
    """How many updates of `one` come before the first with a short batch. It began after `done` updates of `other`."""
    from_loader = at_loader(one, other)
    usual = len(of_all_ranks(other, 1, from_loader))
    last = min(one.updates, other.updates - done)
    for number in range(1, last + 1):
        sizes = {len(of_all_ranks(one, number, from_loader)), len(of_all_ranks(other, done + number, from_loader))}
        if len(sizes) > 1 or 0 < max(sizes) < usual:
            return number - 1
    return last


def same_updates(one: RunRecord, other: RunRecord, last: int, done: int = 0) -> int:
    """How many of the first `last` updates of `one` had the rows of `other`, in any order."""
    from_loader = at_loader(one, other)
    for number in range(1, last + 1):
        if contents(one, number, from_loader) != contents(other, done + number, from_loader):
            return number - 1
    return last


def other_order(count: int) -> list[int]:
    """The odd rows and then the even ones backwards, which gives a row other neighbours and another opposite."""
    return [*range(1, count, 2), *reversed(range(0, count, 2))]
