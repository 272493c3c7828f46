"""The property `resume`: new processes that have only the folder go on as the unbroken run does."""

from dataclasses import replace
from functools import partial

from conformance.record.records import RunRecord
from conformance.result import Result

from .. import exact, matching, origin, positions, restarts, restored, rows
from ..comparison import Comparison
from ..driver import BrokeDown, Checkpoint, Driver, TrainingRun
from ..layout import Layout, counted
from ..restored import LostState
from ..round_off import MOST_EXACT_RANKS
from . import common, ranks

_OTHER_NUMBERS = (
    "after a restart the random numbers are other ones, as the checkpoint loses a global random generator. "
    "To resume exactly, save each rank's state, as with torch.get_rng_state(), or seed it from the number of the step"
)
_OTHER_SEEDS = "each step seeds itself otherwise after a restart, so later weights were not compared"
_OTHER_ROWS = "after a restart it trains on other rows, as from another shuffle, so later weights were not compared"


def judge(driver: Driver, baseline: TrainingRun, result: Result) -> None:
    exact_with: list[Layout] = []
    for layout in driver.checkpoint_layouts():
        if driver.has_hung() and not driver.has_run(layout):
            continue
        try:
            lost = _Restarts(driver, baseline, layout, result).first_lost_state()
        except BrokeDown as error:
            common.report_breakdown("resume", error, result)
            if result.fails("resume"):
                return
            continue
        except common.CannotJudge as reason:
            result.add("resume", "cannot be judged", str(reason))
            continue
        if lost is not None:
            text = f"with {layout}, {lost.text}"
            if exact_with:
                text += f"\nIt is exact with {exact_with[0]}: look at state that each process keeps for itself."
            result.add("resume", "fails", text, lost.stage, lost.origin)
            return
        exact_with.append(layout)
    if exact_with:
        sizes = common.listed(layout.ranks for layout in exact_with)
        result.add("resume", "holds", f"on {sizes} ranks, a restart goes on as the unbroken run does")
    result.add("resume", "not checked", "no layout could be run")


class _Restarts:
    """Those of one layout."""

    def __init__(self, driver: Driver, baseline: TrainingRun, layout: Layout, result: Result) -> None:
        self._driver, self._baseline, self._layout, self._result = driver, baseline, layout, result
        self._unbroken = driver.natural(layout)

    def first_lost_state(self) -> LostState | None:
        driver = self._driver
        saving = driver.saving(self._unbroken)
        difference = exact.first_difference(saving.record, self._unbroken.record)
        if difference is not None:
            self._require_steady(self._unbroken)
            return LostState(difference.stage, f"saving changes the run: {difference}")
        checkpoints = restarts.early_and_late(driver, saving)
        if not checkpoints:
            raise common.CannotJudge(no_checkpoint(saving))
        is_first = self._layout == driver.checkpoint_layouts()[0]
        if self._layout.ranks > MOST_EXACT_RANKS and not is_first:
            checkpoints = checkpoints[-1:]
        for checkpoint in checkpoints:
            lost = self._restart(saving, checkpoint, again=is_first and checkpoint is checkpoints[0])
            if lost is not None:
                return lost
        if not driver.chooses_rows:
            driver.discard_checkpoints(saving)
        return None

    def _restart(self, saving: TrainingRun, checkpoint: Checkpoint, again: bool = False) -> LostState | None:
        """With `again`, the restarted run saves too, and is restarted in its turn."""
        driver = self._driver
        again = again and (driver.chooses_rows or checkpoint.done + 2 <= driver.updates)
        plan = replace(restarts.plan_from(driver, saving, checkpoint), saves=again or driver.chooses_rows)
        lost = driver.confirmed(plan, partial(self._compare, saving, checkpoint))
        if lost is not None or not again:
            return lost
        resumed = driver.run(plan)
        for second in restarts.usable_checkpoints(driver, resumed)[:1]:
            lost = self._restart(resumed, second)
        driver.discard_checkpoints(resumed)
        return lost

    def _compare(self, saving: TrainingRun, checkpoint: Checkpoint, resumed: TrainingRun) -> LostState | None:
        done = restarts.resumed_after(self._driver, resumed.record, saving.record, checkpoint)
        lost: LostState | None
        if done == 0 and checkpoint.done > 0:
            lost = LostState("weights", "it starts from the beginning, and takes nothing from the checkpoint")
        else:
            lost = self._judge(saving, checkpoint.done if done is None else done, resumed)
        if lost is None:
            return None
        when = f"after a restart from update {done or checkpoint.done}"
        if checkpoint.done_before:
            when = f"after a second restart in a row, from update {checkpoint.done_before} and {checkpoint.done} later"
        return replace(lost, text=f"{when}, {lost.text}")

    def _judge(self, saving: TrainingRun, done: int, resumed: TrainingRun) -> LostState | None:
        found, expected = resumed.record, saving.record
        lost = restored.first_lost_state(found, expected, done)
        if self._driver.chooses_rows and (lost is None or lost.stage != "weights"):
            lost = _both(_lost_position(found, expected, done), lost)
        if lost is not None:
            return lost
        has_loader = self._driver.chooses_rows and rows.at_loader(found, expected)
        if has_loader and not positions.are_the_same(found, expected, done):
            self._result.note(_OTHER_ROWS)
            return self._drift(saving, resumed)
        if exact.first_difference(found, expected, done) is not None and _draws_differ(found, expected, done):
            resumed = self._with_the_unbroken_generators(resumed, expected, done)
            found = resumed.record
            if _draws_differ(found, expected, done, moments=("end",)) or _seeds_its_inputs(found, expected, done):
                self._result.note(_OTHER_SEEDS)
                return self._drift(saving, resumed)
        if self._driver.chooses_rows and not _have_the_same_inputs(found, expected, done):
            self._result.note(_OTHER_ROWS)
            return self._drift(saving, resumed)
        return self._later_difference(saving, done, resumed) or self._drift(saving, resumed)

    def _with_the_unbroken_generators(self, resumed: TrainingRun, unbroken: RunRecord, done: int) -> TrainingRun:
        """So that lost state cannot hide behind dropout."""
        again = self._driver.run(resumed.plan.probing(generators_from=(unbroken.folder, done)))
        if exact.first_difference(again.record, resumed.record) is not None:
            self._result.note(_OTHER_NUMBERS)
        return again

    def _later_difference(self, saving: TrainingRun, done: int, resumed: TrainingRun) -> LostState | None:
        found, expected = resumed.record, saving.record
        last = min(found.updates, expected.updates - done)
        difference = exact.first_difference(found, expected, done)
        if difference is None:
            for number in range(2, last + 1):
                lost = restored.module_tensors_differ(found, expected, done, number)
                if lost is not None:
                    return lost
            return None
        unmatched = matching.unmatched_among_ranks(expected, self._baseline.record)
        comparison = Comparison(self._driver, resumed, saving, last, done, unmatched, unmatched)
        deviation = comparison.first_deviation()
        if deviation is None and self._layout.ranks > MOST_EXACT_RANKS:
            return None
        self._require_steady(saving)
        if deviation is None:
            return LostState(
                difference.stage, f"the run differs: {difference} (within round-off, but a resume must be exact)"
            )
        cause = origin.find(comparison, deviation, "the unbroken run's")
        hint = "The weights and the optimizer's state come back, so look at what else the step reads."
        if deviation.stage == "weights" and not deviation.factors.keys() & found.update(1).trained.keys():
            hint = "Look at whether that is in the checkpoint."
        return LostState(
            deviation.stage, f"the run differs: {deviation}\n{cause.sentence}\n{hint}".replace("\n\n", "\n"), cause.name
        )

    def _drift(self, saving: TrainingRun, resumed: TrainingRun) -> LostState | None:
        unmatched = matching.unmatched_among_ranks(self._unbroken.record, self._baseline.record)
        stage, text = ranks.first_fault(resumed.record, self._baseline.record, unmatched)
        if text and not ranks.first_fault(saving.record, self._baseline.record, unmatched)[1]:
            return LostState(stage, f"counting from there, {text}")
        return None

    def _require_steady(self, run: TrainingRun) -> None:
        again = self._driver.run(replace(run.plan, repetition=1, is_fresh=True, saves=run.plan.saves))
        difference = exact.first_difference(again.record, run.record)
        if difference is not None:
            raise common.CannotJudge(f"with {self._layout}, two equal runs disagree: {difference}")


def no_checkpoint(saving: TrainingRun) -> str:
    updates = counted(saving.record.updates, "update")
    if saving.checkpoints:
        return f"it saves only after the last of its {updates}. Make it save earlier, or raise --updates"
    return f"it saves nothing into its folder within {updates}. Make it save more often, or raise --updates"


def _both(first: LostState | None, second: LostState | None) -> LostState | None:
    if first is None or second is None:
        return first or second
    return replace(first, text=f"{first.text}\nAlso, {second.text}")


def _lost_position(found: RunRecord, expected: RunRecord, done: int) -> LostState | None:
    text = positions.fault(found, expected, done)
    if text:
        return LostState("rows", text, "the rows")
    ends, expected_ends = found.facts[0].ended_by_itself, expected.facts[0].ended_by_itself
    total = done + found.updates
    if (ends and total < expected.updates) or (expected_ends and total > expected.updates):
        how_many = f"{'' if ends else 'more than '}{counted(total, 'update')} in all"
        usual = f"{'' if expected_ends else 'more than '}{expected.updates}"
        return LostState(
            "updates", f"it takes {how_many}, and the unbroken run {usual}: its count is not restored", "the rows"
        )
    return None


def _have_the_same_inputs(found: RunRecord, expected: RunRecord, done: int) -> bool:
    for number in range(1, min(found.updates, expected.updates - done) + 1):
        for one, other in zip(found.by_rank(number), expected.by_rank(done + number), strict=True):
            if rows.samples(one, True) != rows.samples(other, True):
                return False
            if number == 1 and one.model_rows != other.model_rows:  # later ones may depend on the weights
                return False
            if not one.batches and one.model_rows != other.model_rows:
                return False
    return True


def _draws_differ(
    found: RunRecord, expected: RunRecord, done: int, moments: tuple[str, ...] = ("start", "forward", "end")
) -> bool:
    """Whether a step that draws random numbers had another generator at one of these moments."""
    for number in range(1, min(found.updates, expected.updates - done) + 1):
        for one, other in zip(found.by_rank(number), expected.by_rank(done + number), strict=True):
            if one.is_final or other.is_final:
                continue
            for kind in other.generators_drawn_from("start", "end") | other.generators_drawn_from("forward", "end"):
                if not all(one.shares_generator(other, kind, moment) for moment in moments):
                    return True
    return False


def _seeds_its_inputs(found: RunRecord, expected: RunRecord, done: int) -> bool:
    """Whether a step that began with the right generators has seeded them otherwise, and drawn the model's inputs."""
    difference = exact.first_difference(found, expected, done)
    if difference is None:
        return False
    for one, other in zip(found.by_rank(difference.number - done), expected.by_rank(difference.number), strict=True):
        kinds = other.generators_drawn_from("start", "forward")
        is_seeded_otherwise = not all(one.shares_generator(other, kind, "forward") for kind in kinds)
        if is_seeded_otherwise and one.first_inputs != other.first_inputs:
            return True
    return False
