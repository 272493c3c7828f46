"""The property `data`: several ranks see as many different samples as one does, in a new order in each epoch."""

import math
from dataclasses import dataclass, field
from typing import Any

from conformance.record.records import Epoch, LoadedBatch, RunRecord
from conformance.result import Result

from .. import rows
from ..driver import BrokeDown, Driver
from ..layout import ALONE, Layout, counted
from . import common

_LEAST_ORDER = 8  # fewer samples can come in the same order by chance
_SIGMAS = 4


@dataclass
class _EpochSeen:
    """What all ranks saw of one epoch, update by update."""

    epoch: Epoch
    samples: list[Any] = field(default_factory=list)
    planned: int = 0  # rows, if all ranks go to its end
    is_finished: bool = True


def judge(driver: Driver, result: Result) -> None:
    first = driver.natural(driver.baseline_layout).record
    alone = first if driver.baseline_layout == ALONE else None  # the script may need several ranks
    if not rows.of_all_ranks(first, 1, rows.at_loader(first)):
        result.add("data", "cannot be judged", "no rows were seen, neither from a DataLoader nor at a module's input")
        return
    compared = []
    for layout in sorted(driver.layouts, key=lambda one: (one.ranks == 1, one.machines, one)):
        if (layout.ranks == 1 and layout != ALONE) or (driver.has_hung() and not driver.has_run(layout)):
            continue
        try:
            record = driver.natural(layout).record
        except BrokeDown as error:
            common.report_breakdown("data", error, result)
            continue
        text = _first_fault(record, alone, layout, result)
        if text and common.report_model_parallelism("data", driver, record, first, result):
            continue
        if text:
            result.add("data", "fails", f"with {layout}, {text}", "rows", "the rows")
            return
        if alone is None and _ranks_overlap(record):
            reason = "its ranks share samples within an epoch, and only a run on one rank could show if that is meant"
            result.add("data", "cannot be judged", f"with {layout}, {reason}")
        if len(record.first_of_each_share()) > 1 or rows.at_loader(record):
            compared.append(layout)
    epochs = _epochs(first) if rows.at_loader(first) else []
    if len(epochs) == 1 and epochs[0].epoch.shuffles:
        result.note(
            "the run ends within its first epoch, so it cannot show whether the next is shuffled anew: "
            "use less data, or raise --global-batch or --updates"
        )
    if not compared:
        result.add(
            "data", "not checked", "all ranks share their rows, and there is no loader. Give a larger world size"
        )
        return
    what = "the ranks see as many different samples as one rank does" if alone else "each rank has samples of its own"
    finished = sum(one.is_finished for one in epochs)
    over = f", over {counted(finished, 'epoch') if finished else counted(first.updates, 'update')}"
    result.add("data", "holds", f"in {counted(len(compared), 'layout')}, {what}{over}")


def _first_fault(record: RunRecord, alone: RunRecord | None, layout: Layout, result: Result) -> str:
    from_loader = rows.at_loader(record, alone or record)
    text = _workers_repeat(record) if from_loader else ""
    if not text and len(record.first_of_each_share()) > 1:
        # Repeated augmentation gives the ranks the same samples on purpose, and repeats them on one rank too.
        if alone is None or not _mostly_repeats(alone, from_loader):
            text = _same_rows(record, from_loader, layout)
        text = text or _fewer_samples(record, alone, from_loader, result) or _same_noise(record, result)
        _note_equal_generators(record, result)
    return text or (_same_order(record) if from_loader else "")


def _fewer_samples(record: RunRecord, alone: RunRecord | None, from_loader: bool, result: Result) -> str:
    if alone is None:
        return ""
    if from_loader and _each_rank_takes_all(record, alone):
        result.note("each rank goes through all the data in an order of its own, so an epoch repeats every sample")
        return ""
    text = _repeats_in_updates(record, alone, from_loader)
    return text or (_repeats_in_epochs(record, alone, result) if from_loader else _repeats_in_time(record, alone))


def _ranks_overlap(record: RunRecord) -> bool:
    """Whether the ranks repeat each other's samples more than padding and their own repeats explain."""
    ranks = record.first_of_each_share()
    if len(ranks) == 1 or not rows.at_loader(record):
        return False
    repeats = sum(max(_repeats(seen.samples) - len(ranks), 0) for seen in _epochs(record, by_content=True))
    own_repeats = 0
    for rank in ranks:
        samples = []
        for batch in _batches(record, rank):
            samples += [(batch.epoch.number, one.content) for one in batch.samples]
        own_repeats += _repeats(samples)
    return _is_beyond_chance(repeats, own_repeats * len(ranks))


def _ids(record: RunRecord, number: int, rank: int, from_loader: bool) -> list[Any]:
    """An index means the same sample on two ranks only if they hold the same dataset."""
    update = record.update(number, rank)
    if not from_loader:
        return list(update.model_rows)
    return [one for batch in update.batches for one in _ids_of_batch(batch)]


def _ids_of_batch(batch: LoadedBatch) -> list[Any]:
    return [(batch.epoch.dataset, rows.identity(sample)) for sample in batch.samples]


def _all_ids(record: RunRecord, number: int, from_loader: bool) -> list[Any]:
    return [one for rank in record.first_of_each_share() for one in _ids(record, number, rank, from_loader)]


def _repeats(samples: list[Any]) -> int:
    return len(samples) - len(set(samples))


def _mostly_repeats(record: RunRecord, from_loader: bool) -> bool:
    updates = [_all_ids(record, number, from_loader) for number in record.numbers]
    return 4 * sum(map(_repeats, updates)) > sum(map(len, updates))


def _is_beyond_chance(repeats: float, usual: float) -> bool:
    return repeats - usual > _SIGMAS * math.sqrt(repeats + usual)


def _repeats_in_updates(record: RunRecord, alone: RunRecord, from_loader: bool) -> str:
    """One rank is given as many rows, however many updates it takes for them."""
    stream = [one for number in alone.numbers for one in _all_ids(alone, number, from_loader)]
    updates = [_all_ids(record, number, from_loader) for number in record.numbers]
    size = min(len(updates[0]), len(stream))
    if size == 0:
        return ""
    windows = [stream[start : start + size] for start in range(0, len(stream) - size + 1, size)]
    usual = sum(map(_repeats, windows)) / len(windows) * len(updates)
    repeats = sum(_repeats(update[:size]) for update in updates)
    if not _is_beyond_chance(repeats, usual):
        return ""
    number = max(record.numbers, key=lambda one: _repeats(updates[one - 1]))
    distinct = f"{len(set(updates[number - 1]))} different samples among its {len(updates[number - 1])} rows"
    expected = round(size - usual / len(updates))
    return f"update {number} has {distinct}, where one rank has about {expected}: the shares overlap"


def _same_rows(record: RunRecord, from_loader: bool, layout: Layout) -> str:
    first_with: dict[Any, int] = {}
    for rank in record.first_of_each_share():
        history = tuple(frozenset(_ids(record, number, rank, from_loader)) for number in record.numbers)
        first = first_with.setdefault(history, rank)
        if first != rank and len(frozenset().union(*history)) > 2:
            where = ", as when the sampler gets LOCAL_RANK for RANK" if layout.machines > 1 else ""
            return (
                f"ranks {first} and {rank} train on the same samples in every update{where}: each needs its own share"
            )
    return ""


def _batches(record: RunRecord, rank: int) -> list[LoadedBatch]:
    """Of the loader that gives the first batch."""
    batches = [batch for number in record.numbers for batch in record.update(number, rank).batches]
    return [batch for batch in batches if batch.epoch.loader == batches[0].epoch.loader]


def _holds_other_datasets(record: RunRecord) -> bool:
    """Each rank may have cut its own part from the data. Only their contents then show that two parts overlap."""
    return len({_batches(record, rank)[0].epoch.dataset for rank in record.first_of_each_share()}) > 1


def _epochs(record: RunRecord, by_content: bool = False) -> list[_EpochSeen]:
    epochs: dict[int, _EpochSeen] = {}
    batches = [(batch, rank) for rank in record.first_of_each_share() for batch in _batches(record, rank)]
    counted_already = set()
    for batch, rank in sorted(batches, key=lambda pair: (pair[0].epoch.number, pair[0].position)):
        seen = epochs.setdefault(batch.epoch.number, _EpochSeen(batch.epoch))
        seen.samples += [one.content for one in batch.samples] if by_content else _ids_of_batch(batch)
        if (batch.epoch.number, rank) not in counted_already:
            counted_already.add((batch.epoch.number, rank))
            seen.planned += (batch.epoch.batches or 0) * len(batch.samples)
            seen.is_finished &= (batch.epoch.loader, batch.epoch.number) in record.facts[rank].finished_epochs
    return list(epochs.values())


def _each_rank_takes_all(record: RunRecord, alone: RunRecord) -> bool:
    usual, seen = _epochs(alone)[0], _epochs(record)[0]
    padding = 2 * len(_all_ids(record, 1, True))
    return usual.planned > 0 and seen.planned >= max(1.5 * usual.planned, usual.planned + padding)


def _repeats_in_epochs(record: RunRecord, alone: RunRecord, result: Result) -> str:
    usual, ranks = _epochs(alone)[0], len(record.first_of_each_share())
    may_drop = len(_all_ids(record, 1, True)) * (1 if usual.is_finished else 2) + ranks  # short of one more update
    by_content = _holds_other_datasets(record)
    if by_content:
        usual = _epochs(alone, by_content)[0]
    whole = len(set(usual.samples)) if usual.is_finished else usual.planned or len(set(usual.samples))
    repeats = usual_repeats = 0
    for seen in _epochs(record, by_content):
        distinct = len(set(seen.samples))
        draws_once = usual.epoch.is_partition or not _repeats(usual.samples)
        if seen.is_finished and draws_once and whole - distinct >= may_drop:
            text = f"epoch {seen.epoch.number} leaves samples out: it has {distinct}, and {whole} on one rank"
            if _repeats(seen.samples) >= ranks:
                text += ". Others come twice: see that all ranks split and shuffle the data with one seed"
            return text
        if seen.is_finished and len(seen.samples) > len(usual.samples) and usual.is_finished and distinct >= whole:
            result.note("the sampler pads an epoch with samples that it repeats, so that all ranks have as many")
            continue
        rows_compared = min(len(seen.samples), len(usual.samples))
        if len(seen.samples) > len(usual.samples) and usual.is_finished:
            repeats += whole - distinct + _repeats(usual.samples)
        else:
            repeats += _repeats(seen.samples[:rows_compared])
        usual_repeats += _repeats(usual.samples[:rows_compared])
        is_exact = usual.epoch.is_partition and seen.epoch.is_partition and not usual_repeats and not by_content
        if repeats >= ranks if is_exact else _is_beyond_chance(repeats, usual_repeats):
            return (
                f"epoch {seen.epoch.number} has {distinct} different samples among {len(seen.samples)} rows, which one "
                "rank does not repeat: see that all ranks shuffle alike, and that each takes its own share"
            )
        if is_exact:
            repeats = 0
    return ""


def _repeats_in_time(record: RunRecord, alone: RunRecord) -> str:
    """Without a loader, an epoch ends where one rank first repeats a sample."""
    epoch: set[Any] = set()
    for sample in (one for number in alone.numbers for one in _all_ids(alone, number, False)):
        if sample in epoch:
            break
        epoch.add(sample)
    samples = [one for number in record.numbers for one in _all_ids(record, number, False)][: len(epoch)]
    if not _is_beyond_chance(_repeats(samples), 1):
        return ""
    return f"its first {len(samples)} rows are {len(set(samples))} different samples, and one rank repeats none so soon"


def _workers_repeat(record: RunRecord) -> str:
    for rank in record.first_of_each_share():
        batches = [one for one in _batches(record, rank) if one.epoch.workers > 1 and one.epoch.number == 1]
        contents = {batch.position: [sample.content for sample in batch.samples] for batch in batches}
        starts = [at for at in contents if at % batches[0].epoch.workers == 0 and at + 1 in contents]
        is_varied = len({one for batch in contents.values() for one in batch}) > 1
        if starts and is_varied and all(contents[at] == contents[at + 1] for at in starts):
            return (
                "the loader's workers yield the same batches, so each sample is trained on several times: "
                "share out the data by get_worker_info(), and seed each worker's own generator"
            )
    return ""


def _same_order(record: RunRecord) -> str:
    orders = []
    for seen in _epochs(record):
        if seen.epoch.shuffles:
            orders.append((seen.epoch.number, seen.samples))
    for (number, order), (following, next_order) in zip(orders, orders[1:], strict=False):  # noqa: RUF007
        length = min(len(order), len(next_order))
        if len(set(order[:length])) >= _LEAST_ORDER and order[:length] == next_order[:length]:
            return (
                f"epoch {following} has the order of epoch {number}: call the sampler's set_epoch() before each epoch"
            )
    return ""


def _same_noise(record: RunRecord, result: Result) -> str:
    ranks = record.first_of_each_share()
    for number in record.numbers:
        first_seen: dict[bytes, tuple[int, bytes]] = {}
        for rank in ranks:
            for noise in record.update(number, rank).added_noise:
                other, tensor = first_seen.setdefault(noise.random, (rank, noise.tensor))
                if other == rank or tensor == noise.tensor:
                    continue
                if record.facts[rank].card_seed != record.facts[other].card_seed:
                    result.note("the ranks add the same noise on the CPU, but seed their cards apart: try --device")
                    return ""
                return (
                    f"ranks {other} and {rank} add the same noise to different rows in update {number} ({noise.line}): "
                    "seed each rank differently once the model is built"
                )
    return ""


def _note_equal_generators(record: RunRecord, result: Result) -> None:
    first, second = record.first_of_each_share()[:2]
    for number in record.numbers:
        one, other = record.update(number, first), record.update(number, second)
        if any(
            one.shares_generator(other, kind, "forward") for kind in one.generators_drawn_from("forward", "backward")
        ):
            result.note("all ranks draw the same random numbers, so their dropout masks or augmentations are equal")
            return
