"""The property `reshard`: a checkpoint of another world size goes on within round-off, or is refused."""

import itertools
from functools import partial

from conformance.record import summary
from conformance.record.records import RunRecord, union
from conformance.result import Result, Status

from .. import matching, origin, positions, restarts, rows
from ..comparison import Comparison
from ..driver import BrokeDown, Checkpoint, Driver, TrainingRun
from ..layout import Layout
from ..restored import Loss
from . import by_nature, common, ranks
from .resume import no_checkpoint


def judge(driver: Driver, baseline: TrainingRun, splits_alike: bool, result: Result) -> None:
    """Unless the layouts are known to train alike, only what the load has restored can be compared."""
    layouts = [one for one in driver.checkpoint_layouts() if driver.has_run(one) or not driver.has_hung()]
    if len(layouts) < 2:
        status: Status = "cannot be judged" if list(driver.wanted) == ["reshard"] else "not checked"
        result.add("reshard", status, "there is only one world size. Give another")
        return
    moves = [move for pair in itertools.pairwise(layouts) for move in (pair[::-1], pair)]
    resumed, refusals = [], []
    for source, target in moves:
        words = f"saved with {source} and loaded with {target}"
        try:
            loss = _Move(driver, baseline, source, target, splits_alike, result).first_loss()
        except BrokeDown as error:
            if error.is_refusal and _loads_its_own(driver, target):
                refusals.append(f"{words}: {error.details.strip().splitlines()[0]}")
                continue
            error.args = (
                f"{error}\nThe checkpoint was {words}. Only an exception from the load on all ranks is a refusal.",
            )
            common.report_breakdown("reshard", error, result)
            return
        if loss is not None:
            result.add("reshard", "fails", f"{words}, {loss.text}", loss.stage, loss.origin)
            return
        resumed.append(f"{source.ranks} to {target.ranks}")
    if refusals:
        result.note(f"the load refuses another world size, which is no fault: {refusals[0]}")
    how = "it goes on as the unbroken run does" if splits_alike else "the load restores the weights"
    texts = [f"from {common.listed(resumed)} ranks, {how}"] if resumed else ["nothing was resharded"]
    if refusals:
        texts.append(f"{len(refusals)} of {len(moves)} loads were refused")
    result.add("reshard", "holds", "; ".join(texts))


def _loads_its_own(driver: Driver, layout: Layout) -> bool:
    try:
        saving = driver.saving(driver.controlled(layout))
        for checkpoint in restarts.usable_checkpoints(driver, saving)[-1:]:
            driver.run(restarts.plan_from(driver, saving, checkpoint))
    except BrokeDown:
        return False
    return True


class _Move:
    def __init__(
        self, driver: Driver, baseline: TrainingRun, source: Layout, target: Layout, splits_alike: bool, result: Result
    ) -> None:
        self._driver, self._baseline, self._splits_alike, self._result = driver, baseline, splits_alike, result
        self._unbroken, self._target = driver.controlled(source), driver.controlled(target)
        self._expected_unmatched = matching.unmatched_with_baseline(self._unbroken.record, baseline.record)
        self._found_unmatched = matching.unmatched_with_baseline(self._target.record, baseline.record)

    def first_loss(self) -> Loss | None:
        driver = self._driver
        saving = driver.saving(self._unbroken)
        checkpoints = restarts.usable_checkpoints(driver, saving)
        if not checkpoints:
            self._result.add("reshard", "cannot be judged", no_checkpoint(saving))
            return None
        checkpoint = checkpoints[-1]
        if driver.chooses_rows:  # before any short batch, if there is one
            full = rows.full_updates(self._target.record, self._unbroken.record)
            checkpoint = next((one for one in reversed(checkpoints) if one.done < full), checkpoint)
        plan = restarts.plan_from(driver, saving, checkpoint, self._target.plan.layout)
        loss = driver.confirmed(plan, partial(self._compare, checkpoint))
        for run in (self._target, self._unbroken) if loss else ():
            if common.report_model_parallelism("reshard", driver, run.record, self._baseline.record, self._result):
                return None
        return loss

    def _compare(self, checkpoint: Checkpoint, resumed: TrainingRun) -> Loss | None:
        found, expected = resumed.record, self._unbroken.record
        if not found.updates:
            return Loss("updates", f"it takes no further update after update {checkpoint.done}")
        done = restarts.resumed_after(self._driver, found, expected, checkpoint) or checkpoint.done
        loss = self._restored(found, expected, done, "before")
        if loss is None and self._splits_alike:
            loss = self._goes_on(resumed, done)
        if loss is not None:
            return loss
        stage, text = ranks.first_fault(found, self._baseline.record, self._found_unmatched)
        if text and not ranks.first_fault(self._target.record, self._baseline.record, self._found_unmatched)[1]:
            return Loss(stage, f"counting from the restart, {text}")
        return None

    def _restored(self, found: RunRecord, expected: RunRecord, done: int, field: str) -> Loss | None:
        """`field` is "before" for the weights, or "state" for the optimizer's."""
        if done >= expected.updates:
            return None
        sides = []
        for record, number, unmatched in (
            (found, 1, self._found_unmatched),
            (expected, done + 1, self._expected_unmatched),
        ):
            by_rank = []
            for update, left_out in zip(record.by_rank(number), unmatched, strict=True):
                tensors = getattr(update, field)
                by_rank.append({k: one for k, one in tensors.items() if k.rpartition(" of ")[2] not in left_out})
            sides.append(union(by_rank))
        trained = {name for update in found.by_rank(1) for name in update.before} - set().union(*self._found_unmatched)
        what, stage = ("the weights are", "weights") if field == "before" else ("the optimizer's state is", "state")
        for name, one in sides[1].items():
            if name not in sides[0] and field == "state" and name.rpartition(" of ")[2] in trained and one.norm:
                return Loss(stage, f"{what} not restored: {name} is missing", "the optimizer")
            if (
                name in sides[0]
                and sides[0][name].shape == one.shape
                and not matching.starts_alike(sides[0][name], one)
            ):
                difference = summary.describe_difference(name, sides[0][name], one)
                return Loss(stage, f"{what} not restored: {difference}", name if field == "before" else "the optimizer")
        return None

    def _goes_on(self, resumed: TrainingRun, done: int) -> Loss | None:
        found, expected = resumed.record, self._unbroken.record
        last = min(found.updates, expected.updates - done)
        if self._driver.chooses_rows:
            # Only layouts that take the samples in one order can be expected to go on with the same ones.
            full = rows.full_updates(self._target.record, expected)
            if rows.same_updates(self._target.record, expected, full) > done and not self._result.fails("resume"):
                text = positions.fault(found, expected, done, full - done)
                if text:
                    return Loss("rows", text, "the rows")
            last = rows.same_updates(found, expected, rows.full_updates(found, expected, done), done)
            if last == 0:
                self._result.note("at another world size it goes on with other rows, so only its state was compared")
                return self._restored(found, expected, done, "state")
        comparison = Comparison(
            self._driver, resumed, self._unbroken, last, done, self._found_unmatched, self._expected_unmatched
        )
        deviation = comparison.first_deviation()
        if deviation is None:
            return None
        loss = self._restored(found, expected, done, "state")
        if loss is not None:
            return loss
        reason = by_nature.cause(self._driver, comparison, deviation)
        if reason:
            self._result.add("reshard", "cannot be judged", reason)
            return None
        cause = origin.find(comparison, deviation, "the unbroken run's")
        return Loss(deviation.stage, f"the run differs: {deviation}\n{cause.sentence}".rstrip(), cause.name)
