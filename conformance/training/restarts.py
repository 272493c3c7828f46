"""What `resume`, `reshard` and `crash` share: which checkpoints to try, and from which update a restart goes on."""

from conformance.record.records import RunRecord, union
from conformance.record.summary import Summaries

from .driver import BrokeDown, Checkpoint, Driver, Plan, TrainingRun
from .layout import Layout
from .matching import starts_alike

_MOST_TRIES = 3


def plan_from(driver: Driver, saving: TrainingRun, checkpoint: Checkpoint, layout: Layout | None = None) -> Plan:
    return Plan(
        layout or saving.plan.layout, saving.plan.probes, saves=driver.chooses_rows and layout is None, start=checkpoint
    )


def usable_checkpoints(driver: Driver, run: TrainingRun) -> list[Checkpoint]:
    """Those that updates follow, and if possible two, since a lost schedule may show only in the second."""
    if not driver.chooses_rows:
        return run.checkpoints
    for following in (2, 1):
        found = [one for one in run.checkpoints if one.done + following <= run.record.updates]
        if found:
            return found
    return []


def early_and_late(driver: Driver, run: TrainingRun) -> list[Checkpoint]:
    """A script's first saves may hold something else than a checkpoint, such as its settings or its best weights."""
    checkpoints = usable_checkpoints(driver, run)
    if len(checkpoints) < 2 or not driver.chooses_rows:
        return checkpoints
    for early in checkpoints[:-1][:_MOST_TRIES]:
        try:
            resumed = driver.run(plan_from(driver, run, early))
        except BrokeDown as error:
            if error.kind != "error":
                raise
            continue
        if resumed_after(driver, resumed.record, run.record, early):
            return [early, checkpoints[-1]]
    return checkpoints[-1:]


def resumed_after(driver: Driver, resumed: RunRecord, unbroken: RunRecord, checkpoint: Checkpoint) -> int | None:
    """After how many updates the unbroken run had the weights that the restart begins with."""
    if not driver.chooses_rows:
        return checkpoint.done
    for number in resumed.numbers:
        start = _before(resumed, number)
        if start:  # else the update was skipped for an overflow
            for done in range(checkpoint.done, -1, -1):
                if done + number <= unbroken.updates and _are_alike(start, _before(unbroken, done + number)):
                    return done
            return None
    return checkpoint.done


def _before(record: RunRecord, number: int) -> Summaries:
    return union([update.before for update in record.by_rank(number)])


def _are_alike(found: Summaries, expected: Summaries) -> bool:
    common = [name for name in expected.keys() & found.keys() if found[name].shape == expected[name].shape]
    return bool(common) and all(starts_alike(found[name], expected[name]) for name in common)
