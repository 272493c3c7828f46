"""Judges whether a restarted script goes on with the right samples."""

from typing import Any

from conformance.record.records import LoadedBatch, RunRecord

from . import rows
from .layout import counted

_LEAST_SAMPLES = 3  # fewer can be those of another update by chance
_LOST = "the loader's position is not restored"
_EPOCH_AGAIN = "it repeats an earlier epoch. Look at the number of the epoch, and at the generator that shuffles"


def fault(resumed: RunRecord, unbroken: RunRecord, done: int, last: int | None = None) -> str:
    """The words for samples that the first `last` updates repeat or pass over, where the unbroken run does neither."""
    from_loader = rows.at_loader(resumed, unbroken)
    old = [_identities(unbroken, number, from_loader) for number in unbroken.numbers]
    new = [_identities(resumed, number, from_loader) for number in resumed.numbers][: len(old) - done]
    for number, samples in enumerate(new[:last], done + 1):
        if samples == old[number - 1]:
            continue
        found = _another_updates_batch(number, samples, old, new[number - done :])
        if from_loader and _begins_an_epoch(unbroken, number) and samples in old[: number - 1]:
            found = found.replace(_LOST, _EPOCH_AGAIN)
        if not found and from_loader:
            found = _within_the_epoch(resumed, unbroken, done, number)
        if not found and not from_loader:
            found = _without_a_loader(number, samples, old)
        return found
    return ""


def are_the_same(resumed: RunRecord, unbroken: RunRecord, done: int) -> bool:
    from_loader = rows.at_loader(resumed, unbroken)
    for number in range(1, min(resumed.updates, unbroken.updates - done) + 1):
        if _identities(resumed, number, from_loader) != _identities(unbroken, done + number, from_loader):
            return False
    return True


def _identities(record: RunRecord, number: int, from_loader: bool) -> frozenset[Any]:
    return frozenset(map(rows.identity, rows.of_all_ranks(record, number, from_loader)))


def _another_updates_batch(
    number: int, samples: frozenset[Any], old: list[frozenset[Any]], following: list[frozenset[Any]]
) -> str:
    for other in sorted(range(1, len(old) + 1), key=lambda one: (one > number, abs(one - number))):
        if old[other - 1] != samples or not samples:
            continue
        if len(samples) < _LEAST_SAMPLES and following[:2] != old[other : other + 2]:
            continue
        if other < number:
            return f"update {number} trains on the batch of update {other}: {_LOST}"
        passed = counted(other - number, "update")
        return (
            f"update {number} trains on the batch of update {other}, and passes over the samples of {passed}: {_LOST}"
        )
    return ""


def _begins_an_epoch(unbroken: RunRecord, number: int) -> bool:
    return any(batch.position == 0 for batch in _batches(unbroken, number))


def _without_a_loader(number: int, samples: frozenset[Any], old: list[frozenset[Any]]) -> str:
    """An epoch ends where the unbroken run first repeats a sample."""
    seen: set[Any] = set()
    for earlier in old[: number - 1]:
        seen = set(earlier) if seen & earlier else seen | earlier
    repeated = len(samples & seen)
    if seen.isdisjoint(old[number - 1]) and repeated >= max(_LEAST_SAMPLES, len(samples) / 2):
        return (
            f"update {number} repeats {repeated} samples of earlier updates: the position in the data is not restored"
        )
    return ""


def _within_the_epoch(resumed: RunRecord, unbroken: RunRecord, done: int, number: int) -> str:
    """`number` is the first update with other samples than in the unbroken run."""
    batches, new_batches = _batches(unbroken, number), _batches(resumed, number - done)
    if not batches or not new_batches:
        return ""
    epoch = batches[0].epoch
    earlier: list[Any] = []
    rest: list[Any] = []
    for other in unbroken.numbers:
        for batch in _batches(unbroken, other):
            if (batch.epoch.loader, batch.epoch.number) == (epoch.loader, epoch.number):
                (earlier if other < number else rest).extend(map(rows.identity, batch.samples))
    repeats_by_itself = len(set(earlier + rest)) < len(earlier + rest) - len(batches[0].samples) * len(unbroken.ranks)
    if repeats_by_itself or (not epoch.is_partition and set(earlier) & set(rest)):
        return ""  # it draws with replacement, so any samples are as good as others
    new: list[Any] = []
    for other in range(number - done, resumed.updates + 1):
        for batch in _batches(resumed, other):
            if batch.epoch.number == new_batches[0].epoch.number:
                new.extend(map(rows.identity, batch.samples))
    repeated = set(new[: len(rest)]) & set(earlier) - set(rest)
    if len(repeated) >= (1 if epoch.is_partition else _LEAST_SAMPLES):
        return (
            f"it trains again on {counted(len(repeated), 'sample')} of the same epoch from update {number} on: {_LOST}"
        )
    if earlier and epoch.is_partition and new_batches[0].epoch.batches == epoch.batches:
        return (
            f"update {number} goes on in the middle of an epoch with other samples, so that some are repeated and "
            "others passed over: the loader's position or its order is not restored"
        )
    if not earlier and new_batches[0].position > 0 and epoch.is_partition:
        return f"update {number} passes over the first {counted(new_batches[0].position, 'batch', 'batches')}: {_LOST}"
    return ""


def _batches(record: RunRecord, number: int) -> list[LoadedBatch]:
    return [batch for rank in record.first_of_each_share() for batch in record.update(number, rank).batches]
