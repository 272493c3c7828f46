"""What a restart must bring back to the bit, whatever samples and random numbers it then meets."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

from conformance.record import summary
from conformance.record.records import RunRecord, Update

from . import exact
from .matching import starts_alike

_SAME_LATER_RATE = 1e-4  # relative: an optimizer may adapt its options to the gradients


@dataclass(frozen=True)
class LostState:
    """State that did not come back. `origin` is the tensor or the stage where that first shows."""

    stage: str
    text: str
    origin: str = ""


def first_lost_state(resumed: RunRecord, unbroken: RunRecord, done: int) -> LostState | None:
    """Both runs have one layout, and `resumed` began after `done` updates of `unbroken`."""
    last = min(resumed.updates, unbroken.updates - done)
    if last < 1:
        return None
    pairs = list(zip(resumed.by_rank(1), unbroken.by_rank(done + 1), strict=True))
    for check in (_weights, partial(_optimizer_state, pairs), _loss_scale):
        for rank, (found, expected) in enumerate(pairs):
            lost = check(found, expected)
            if lost is not None:
                return _on_rank(lost, rank)
    lost = _module_tensors(resumed, unbroken, done) or _rates(resumed, unbroken, done, last)
    if lost is None and resumed.updates == unbroken.updates - done:
        lost = _future_rates(resumed, unbroken)
    return lost


def _on_rank(lost: LostState, rank: int) -> LostState:
    if rank == 0:
        return lost
    return LostState(lost.stage, f"on rank {rank} but not on rank 0, {lost.text}", lost.origin)


def _weights(found: Update, expected: Update) -> LostState | None:
    for name, one in expected.before.items():
        if name in found.before and not summary.identical(found.before[name], one):
            difference = summary.describe_difference(name, found.before[name], one)
            return LostState("weights", f"the weights are not restored: {difference}", name)
    return None


def _optimizer_state(all_ranks: list[tuple[Update, Update]], found: Update, expected: Update) -> LostState | None:
    """A load may add entries, as torch's distributed checkpoint does."""
    if not found.before:
        return None  # the update was skipped
    for name, one in expected.state.items():
        if name.rpartition(" of ")[2] not in (*found.before, "the optimizer"):
            continue
        if name not in found.state and one.norm > 0:
            return LostState("state", f"the optimizer's state is not restored: {name} is missing", "the optimizer")
        if name not in found.state or summary.identical(found.state[name], one):
            continue
        if not _is_only_placed_otherwise(name, [(found, expected), *all_ranks]):
            difference = summary.describe_difference(name, found.state[name], one)
            return LostState("state", f"the optimizer's state is not restored: {difference}", "the optimizer")
    return None


def _is_only_placed_otherwise(name: str, pairs: list[tuple[Update, Update]]) -> bool:
    """SGD's momentum has the placements of the first gradient, and after a load those of its parameter."""
    found = summary.joined(one.state[name] for one, _ in pairs if name in one.state)
    expected = summary.joined(one.state[name] for _, one in pairs if name in one.state)
    return bool(found.shard or expected.shard) and found.dtype == expected.dtype and starts_alike(found, expected)


def _loss_scale(found: Update, expected: Update) -> LostState | None:
    words = {"scale": "the loss scale", "_growth_tracker": "the count of steps since the loss scale last changed"}
    for key, what in words.items():
        actual, wanted = (sorted(scaler.get(key, 0) for scaler in one.loss_scales) for one in (found, expected))
        for one, other in zip(actual, wanted, strict=False):
            if one != other:
                return LostState(
                    "state", f"{what} is {one:g}, not {other:g}: the GradScaler is not restored", "the loss scale"
                )
    return None


def moving_tensors(record: RunRecord, number: int) -> dict[str, set[bytes]]:
    """The persistent tensors that every update changes, with their digests as update `number` begins."""
    tables = [record.update(one).module_tensors for one in record.numbers]
    moving: dict[str, set[bytes]] = {}
    for name, digests in tables[number - 1].items():  # several modules may have a tensor of one name
        history = _history(name, tables[1:])  # the first update may only make or copy an average
        if len(history) < 2:
            history = _history(name, tables)
        if len(history) > 1 and all(later - earlier for earlier, later in itertools.pairwise(history)):
            never_changed = set.intersection(*history)
            moving[name] = set(digests) - never_changed
    return moving


def _history(name: str, tables: list[dict[str, list[bytes]]]) -> list[set[bytes]]:
    return [set(table[name]) for table in tables if name in table]


def _module_tensors(resumed: RunRecord, unbroken: RunRecord, done: int) -> LostState | None:
    return module_tensors_differ(resumed, unbroken, done, 1) if done else None


def module_tensors_differ(resumed: RunRecord, unbroken: RunRecord, done: int, number: int) -> LostState | None:
    found = resumed.update(number).module_tensors
    for name, digests in moving_tensors(unbroken, done + number).items():
        if name in found and not digests <= set(found[name]):
            text = f"a module's {name} is not restored, though every update changes it, as it does a moving average"
            return LostState("weights", text, name)
    return None


def _rates(resumed: RunRecord, unbroken: RunRecord, done: int, last: int) -> LostState | None:
    for number in range(1, last + 1):
        pairs = zip(resumed.by_rank(number), unbroken.by_rank(done + number), strict=True)
        for rank, (found, expected) in enumerate(pairs):
            if found.loss_scales != expected.loss_scales:
                return None  # only one of the runs has met an overflow, and has held its scheduler back
            if number == 1:
                text = exact.rates_differ(found.rates, exact.restorable_rates(expected, rank))
            else:
                wanted = {name: {"lr": options.get("lr", 0)} for name, options in expected.rates.items()}
                text = exact.rates_differ(found.rates, wanted, _SAME_LATER_RATE)
            if text:
                text = f"in update {done + number} {text}: look at the scheduler, and at the count that sets the rate"
                return _on_rank(LostState("rates", text, "the rates"), rank)
    return None


def _future_rates(resumed: RunRecord, unbroken: RunRecord) -> LostState | None:
    if resumed.update(resumed.updates).loss_scales != unbroken.update(unbroken.updates).loss_scales:
        return None
    for rank, (found, expected) in enumerate(zip(resumed.facts, unbroken.facts, strict=True)):
        for kind, wanted in expected.future_rates:
            texts = [_first_other_rate(rates, wanted) for other, rates in found.future_rates if other == kind]
            if texts and all(texts):
                text = f"its {kind} is not restored: {texts[0]}. Look at the scheduler's state_dict()"
                return _on_rank(LostState("rates", text, "the rates"), rank)
    return None


def _first_other_rate(found: list[Any], expected: list[Any]) -> str:
    for steps, (rates, wanted) in enumerate(zip(found, expected, strict=False), 1):
        for rate, other in zip(rates, wanted, strict=False):
            if abs(rate - other) > 1e-9 * abs(other):
                return f"{steps:,} of its steps after this run's end, the rate will be {rate:.6g} and not {other:.6g}"
    if len(found) != len(expected):
        return f"it will end after {len(found):,} more steps, and not after {len(expected):,}"
    return ""
