"""The property `reshard`: a checkpoint of another world size goes on within round-off, or is refused."""

import itertools
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from conformance.record import summary
from conformance.record.records import RunRecord, Update, union
from conformance.record.summary import Summaries
from conformance.result import Result, Status

from .. import matching, origin, positions, restarts, rows
from ..comparison import Comparison
from ..driver import BrokeDown, Checkpoint, Driver, TrainingRun
from ..layout import Layout
from ..restored import LostState
from . import by_nature, common, ranks
from .resume import no_checkpoint

_OTHER_ROWS = "restarted at another world size, it goes on with other rows, so reshard compared only its state"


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
            lost = _Move(driver, baseline, source, target, splits_alike, result).first_lost_state()
        except BrokeDown as error:
            if error.is_refusal and _loads_its_own(driver, target):
                refusals.append(f"{words}: {error.details.strip().splitlines()[0]}")
                continue
            error.args = (
                f"{error}\nThe checkpoint was {words}. Only an exception from the load on all ranks is a refusal.",
            )
            common.report_breakdown("reshard", error, result)
            return
        if lost is not None:
            result.add("reshard", "fails", f"{words}, {lost.text}", lost.stage, lost.origin)
            return
        resumed.append(f"{source.ranks} to {target.ranks}")
    if refusals:
        result.note(f"the load refuses another world size, which is no fault: {refusals[0]}")
    how = "it goes on as the unbroken run does"
    if not splits_alike:
        how = "the load restores the weights. What follows is compared only where split holds"
    elif _OTHER_ROWS in result.notes:
        how = "the load restores the weights and the optimizer's state"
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

    def first_lost_state(self) -> LostState | None:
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
        lost = driver.confirmed(plan, partial(self._compare, checkpoint))
        for run in (self._target, self._unbroken) if lost else ():
            if common.report_model_parallelism("reshard", driver, run.record, self._baseline.record, self._result):
                return None
        return lost

    def _compare(self, checkpoint: Checkpoint, resumed: TrainingRun) -> LostState | None:
        found, expected = resumed.record, self._unbroken.record
        if not found.updates:
            return LostState("updates", f"it takes no further update after update {checkpoint.done}")
        done = restarts.resumed_after(self._driver, found, expected, checkpoint) or checkpoint.done
        lost = self._lost_weights(found, done)
        if lost is None and self._splits_alike:
            lost = self._goes_on(resumed, done)
        if lost is not None:
            return lost
        stage, text = ranks.first_fault(found, self._baseline.record, self._found_unmatched)
        if text and not ranks.first_fault(self._target.record, self._baseline.record, self._found_unmatched)[1]:
            return LostState(stage, f"counting from the restart, {text}")
        return None

    def _lost_weights(self, found: RunRecord, done: int) -> LostState | None:
        weights, expected = self._at_the_restart(found, done, attrgetter("before"))
        for name in expected:
            difference = _difference(name, weights, expected)
            if difference:
                return LostState("weights", f"the weights are not restored: {difference}", name)
        return None

    def _lost_optimizer_state(self, found: RunRecord, done: int) -> LostState | None:
        state, expected = self._at_the_restart(found, done, attrgetter("state"))
        trained = _matched(found.by_rank(1), self._found_unmatched, attrgetter("before"))
        for name, one in expected.items():
            difference = _difference(name, state, expected)
            if name not in state and _parameter_of(name) in trained and one.norm > 0:
                difference = f"{name} is missing"
            if difference:
                return LostState("state", f"the optimizer's state is not restored: {difference}", "the optimizer")
        return None

    def _at_the_restart(
        self, found: RunRecord, done: int, tensors_of: Callable[[Update], Summaries]
    ) -> tuple[Summaries, Summaries]:
        """The resumed run's tensors and the unbroken run's, as the first update after the restart finds them."""
        unbroken = self._unbroken.record
        if done >= unbroken.updates:
            return {}, {}
        resumed = _matched(found.by_rank(1), self._found_unmatched, tensors_of)
        return resumed, _matched(unbroken.by_rank(done + 1), self._expected_unmatched, tensors_of)

    def _goes_on(self, resumed: TrainingRun, done: int) -> LostState | None:
        found, expected = resumed.record, self._unbroken.record
        last = min(found.updates, expected.updates - done)
        if self._driver.chooses_rows:
            # Only layouts that take the samples in one order can be expected to go on with the same ones.
            full = rows.full_updates(self._target.record, expected)
            if rows.same_updates(self._target.record, expected, full) > done and not self._result.fails("resume"):
                text = positions.fault(found, expected, done, full - done)
                if text:
                    return LostState("rows", text, "the rows")
            last = rows.same_updates(found, expected, rows.full_updates(found, expected, done), done)
            if last == 0:
                self._result.note(_OTHER_ROWS)
                return self._lost_optimizer_state(found, done)
        comparison = Comparison(
            self._driver, resumed, self._unbroken, last, done, self._found_unmatched, self._expected_unmatched
        )
        deviation = comparison.first_deviation()
        if deviation is None:
            return None
        lost = self._lost_optimizer_state(found, done)
        if lost is not None:
            return lost
        reason = by_nature.cause(self._driver, comparison, deviation)
        if reason:
            self._result.add("reshard", "cannot be judged", reason)
            return None
        cause = origin.find(comparison, deviation, "the unbroken run's")
        return LostState(deviation.stage, f"the run differs: {deviation}\n{cause.sentence}".rstrip(), cause.name)


def _matched(updates: list[Update], unmatched: list[set[str]], tensors_of: Callable[[Update], Summaries]) -> Summaries:
    by_rank = []
    for update, left_out in zip(updates, unmatched, strict=True):
        by_rank.append({name: one for name, one in tensors_of(update).items() if _parameter_of(name) not in left_out})
    return union(by_rank)


def _parameter_of(name: str) -> str:
    """An entry of an optimizer's state is named as in "exp_avg of head.weight"."""
    return name.rpartition(" of ")[2]


def _difference(name: str, found: Summaries, expected: Summaries) -> str:
    if name not in found or found[name].shape != expected[name].shape:
        return ""
    if matching.starts_alike(found[name], expected[name]):
        return ""
    return summary.describe_difference(name, found[name], expected[name])
