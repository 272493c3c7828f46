"""Which samples each rank saw, in the natural runs and after a restart. It illustrates, and judges nothing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from conformance.record.records import RunRecord
from conformance.training import restarts, rows
from conformance.training.driver import Driver, TrainingRun
from conformance.training.layout import ALONE

MOST_UPDATES, MOST_ROWS = 60, 10_000  # of one run


class _Row(NamedTuple):
    sample: Any
    epoch: Any


@dataclass
class _History:
    """`updates` has the rows by update and rank. If it `is_whole`, the script ended by itself after the last."""

    updates: list[list[list[_Row]]]
    is_whole: bool

    def rows(self) -> list[_Row]:
        found = []
        for update in self.updates:
            for of_rank in update:
                found += of_rank
        return found

    def finished_epochs(self) -> dict[Any, int]:
        """For each epoch that is seen to end, the number of its last update."""
        last_updates = {}
        for number, update in enumerate(self.updates, 1):
            for of_rank in update:
                for row in of_rank:
                    last_updates[row.epoch] = number
        if self.is_whole:
            return last_updates
        return {epoch: number for epoch, number in last_updates.items() if number < len(self.updates)}


def collect(driver: Driver) -> list[dict[str, Any]]:
    """The key `samples` of `report.json`."""
    natural = _natural_runs(driver)
    unbroken_runs = [run for run in natural if run.plan.start is None]
    if not unbroken_runs:
        return []
    alone = unbroken_runs[0]
    for run in unbroken_runs:
        if run.plan.layout == ALONE:
            alone = run
    entries = []
    for unbroken in unbroken_runs:
        from_loader = rows.at_loader(unbroken.record, alone.record)
        history, expected = _read(unbroken.record, from_loader), _read(alone.record, from_loader)
        if not history.rows():
            continue
        if not from_loader:
            epoch_rows = _rows_before_a_repeat(expected)
            _cut_into_epochs(history, epoch_rows)
            _cut_into_epochs(expected, epoch_rows)
        entries.append(_entry(unbroken, history, expected, None))
        for run in natural:
            if run.plan.start is None or run.plan.start not in unbroken.checkpoints:
                continue
            done = restarts.resumed_after(driver, run.record, unbroken.record, run.plan.start) or run.plan.start.done
            if done < len(history.updates):
                restarted = _after_a_restart(history, done, _read(run.record, from_loader))
                entries.append(_entry(run, restarted, history, done))
    return entries


def _natural_runs(driver: Driver) -> list[TrainingRun]:
    """The first of each layout and checkpoint. Later ones repeat it with other probes."""
    found: dict[Any, TrainingRun] = {}
    for plan, run in driver.runs.items():
        if isinstance(run, TrainingRun) and not plan.probes.controlled and plan.updates is None:
            found.setdefault((plan.layout, plan.start), run)
    return list(found.values())


def _read(record: RunRecord, from_loader: bool) -> _History:
    updates = []
    count = 0
    holders: dict[tuple[int, bytes], int] = {}
    for number in record.numbers:
        if number > MOST_UPDATES or count >= MOST_ROWS:
            break
        by_rank = []
        for rank in record.first_of_each_share():
            update = record.update(number, rank)
            found = []
            if from_loader:
                for batch in update.batches:
                    # An index means the same sample on two ranks only if they hold the same dataset.
                    holder = holders.setdefault((batch.epoch.loader, batch.epoch.dataset), rank)
                    for sample in batch.samples:
                        found.append(_Row((holder, rows.identity(sample)), (batch.epoch.loader, batch.epoch.number)))
            else:
                found = [_Row(content, None) for content in update.model_rows]
            by_rank.append(found)
            count += len(found)
        updates.append(by_rank)
    return _History(updates, from_loader and len(updates) == record.updates and _ends_its_epochs(record, updates))


def _ends_its_epochs(record: RunRecord, updates: list[list[list[_Row]]]) -> bool:
    if not updates or not record.facts[0].ended_by_itself:
        return False
    return all(row.epoch in record.facts[0].finished_epochs for row in updates[-1][0])


def _rows_before_a_repeat(history: _History) -> int | None:
    """Without a loader, that is where an epoch ends."""
    seen: set[Any] = set()
    for row in history.rows():
        if row.sample in seen:
            return len(seen)
        seen.add(row.sample)
    return None


def _cut_into_epochs(history: _History, epoch_rows: int | None) -> None:
    if epoch_rows is None:
        return
    count = 0
    for update in history.updates:
        for of_rank in update:
            for place, row in enumerate(of_rank):
                of_rank[place] = _Row(row.sample, count // epoch_rows)
                count += 1


def _after_a_restart(unbroken: _History, done: int, resumed: _History) -> _History:
    """New processes count their epochs anew, so each row gets the epoch that the unbroken run had in its place."""
    updates = unbroken.updates[:done]
    for update, expected in zip(resumed.updates, unbroken.updates[done:], strict=False):
        by_rank = []
        for of_rank, expected_rows in zip(update, expected, strict=False):
            found = []
            for place, row in enumerate(of_rank):
                epoch = None
                if expected_rows:
                    epoch = expected_rows[min(place, len(expected_rows) - 1)].epoch
                found.append(_Row(row.sample, epoch))
            by_rank.append(found)
        updates.append(by_rank)
    return _History(updates, unbroken.is_whole and len(updates) == len(unbroken.updates))


def _entry(run: TrainingRun, history: _History, expected: _History, restarted_after: int | None) -> dict[str, Any]:
    """Samples are numbered in the order in which `expected` first saw them."""
    numbers: dict[Any, int] = {}
    for row in expected.rows() + history.rows():
        numbers.setdefault(row.sample, len(numbers))

    seen: set[_Row] = set()
    updates: list[dict[str, Any]] = []
    for update in history.updates:
        entry: dict[str, Any] = {"new": [], "repeated": [], "missed": [], "ends_epoch": False}
        for of_rank in update:
            new: list[int] = []
            repeated: list[int] = []
            for row in of_rank:
                if row in seen:
                    repeated.append(numbers[row.sample])
                else:
                    new.append(numbers[row.sample])
                seen.add(row)
            entry["new"].append(new)
            entry["repeated"].append(repeated)
        updates.append(entry)

    ends, expected_ends = history.finished_epochs(), expected.finished_epochs()
    for number in ends.values():
        updates[number - 1]["ends_epoch"] = True
    for row in dict.fromkeys(expected.rows()):
        if row not in seen and row.epoch in ends and row.epoch in expected_ends:
            updates[ends[row.epoch] - 1]["missed"].append(numbers[row.sample])
    return {
        "layout": str(run.plan.layout),
        "restarted_after": restarted_after,
        "ranks": run.record.first_of_each_share(),
        "count": len(numbers),
        "all_updates": run.record.updates + (restarted_after or 0),
        "updates": updates,
    }
