"""What a trainer's record must satisfy. Each check raises `Mismatch` with the first step and tensor that do not."""

import itertools
from functools import cached_property

import torch

from conformance import causes
from conformance.clauses.subject import Subject
from conformance.compare.difference import largest_difference
from conformance.errors import Mismatch
from conformance.training import exact, matching
from conformance.training.round_off import MOST_EXACT_RANKS

from . import timeline
from .baseline import StepDifference, identical
from .cases import Job, Overflow, Surge
from .plain import PlainRun
from .record import TrainerRecord, WeightHistory
from .timeline import PlannedStep, Stage


class TrainerComparisons:
    def __init__(self, subject: Subject, case: Job, stages: list[Stage]) -> None:
        self._subject, self._case, self._stages = subject, case, stages
        # Whether a surge overflows depends on the library's loss scale, so plain PyTorch stops before the first.
        self._plain_steps: list[PlannedStep] = []
        for step in timeline.all_steps(stages):
            if isinstance(step.op, Surge):
                break
            self._plain_steps.append(step)

    @cached_property
    def _plain(self) -> PlainRun:
        return PlainRun(self._subject, self._case, self._plain_steps)

    def check_against_plain(self, record: TrainerRecord, plain: PlainRun | None = None) -> None:
        """On each rank, the weights are within round-off of plain PyTorch's, and what that leaves alone is exact."""
        plain = plain or self._plain
        rank_0 = _comparable(record.weights, plain)
        for rank, listed in {0: record.weights, **record.differing_ranks}.items():
            history = _comparable(listed, plain)
            where = f"on rank {rank}, " if rank else ""
            moved = _first_untouched_that_moved(rank_0 | history, plain)
            too_far = plain.baseline.first_beyond_round_off(history)
            if moved and (not too_far or moved.step <= too_far.step):
                raise self._mismatch(moved.step, f"{where}a weight that this step must not update has changed: {moved}")
            if too_far:
                raise self._mismatch(too_far.step, f"{where}{too_far}", plain.baseline.errors(history))

    def check_ranks_agree(self, record: TrainerRecord) -> None:
        """All ranks list the same weights, to the bit. Buffers that a forward updates are left out."""
        for rank, history in record.differing_ranks.items():
            for step in history:
                on_rank_0, on_rank = matching.listed_without_running_buffers(
                    [record.update(step), record.update(step, rank)]
                )
                on_one_only = on_rank.keys() ^ on_rank_0.keys()
                if on_one_only:
                    raise Mismatch(f"step {step}: only one of ranks 0 and {rank} lists {min(on_one_only)}")
                difference = exact.tensors_differ(on_rank, on_rank_0)
                if difference:
                    raise self._mismatch(step, f"rank {rank} differs from rank 0: step {step}: {difference}")

    def check_scale_falls(self, record: TrainerRecord) -> None:
        """The step after an overflow has a lower loss scale."""
        if self._case.items:
            return  # the loss's factor then depends on the number of items too
        for stage in self._stages:
            for step, next_step in itertools.pairwise(stage.steps):
                before = record.loss_factors.get(step.number)
                after = record.loss_factors.get(next_step.number)
                if isinstance(step.op, Overflow) and before and after and after >= before:
                    raise Mismatch(
                        f"step {step.number} overflowed, and the loss scale did not fall: "
                        f"the loss was multiplied by {before:g}, and in the next step by {after:g}"
                    )

    def check_saving_changes_nothing(self, with_saves: TrainerRecord, unbroken: TrainerRecord) -> None:
        headline = "saving changed the run"
        _check_same_loss_scales(with_saves, unbroken, headline)
        _check_same_weights(with_saves, unbroken, headline)

    def check_resume_is_exact(self, resumed: TrainerRecord, unbroken: TrainerRecord) -> None:
        """On three or more ranks the weights need only be within round-off, which `check_against_plain` has seen."""
        headline = "the resumed run is not the unbroken one"
        _check_same_loss_scales(resumed, unbroken, headline)
        if self._stages[0].ranks <= MOST_EXACT_RANKS:
            _check_same_weights(resumed, unbroken, headline)

    def check_resumed_from_either_save(self, before: TrainerRecord, after: TrainerRecord) -> None:
        """After a damaged checkpoint was loaded, the run goes on from the last save or from the one before it."""
        try:
            self.check_against_plain(before + after)
        except Mismatch as mismatch:
            saves = timeline.steps_before_each_save(self._stages)
            if len(saves) < 2:
                raise
            steps = [step for step in self._plain_steps if not saves[-2] < step.number <= saves[-1]]
            from_earlier_save = PlainRun(self._subject, self._case, steps)
            try:
                self.check_against_plain(TrainerRecord(before.weights) + after, from_earlier_save)
            except Mismatch:
                raise mismatch from None

    def _mismatch(self, step: int, message: str, errors: list[tuple[float, float]] | None = None) -> Mismatch:
        """A wrong value after a resume counts as lost state."""
        resumed_stages = [stage for stage in self._stages[1:] if stage.steps_before < step]
        if not resumed_stages:
            return Mismatch(message, errors)
        stage = resumed_stages[-1]
        when = f"after a resume from step {stage.steps_before} on {stage.ranks} rank(s)"
        return Mismatch(f"{when}, {message}", errors, cause=causes.LOST_VALUE)


def _check_same_loss_scales(record: TrainerRecord, unbroken: TrainerRecord, headline: str) -> None:
    for step in sorted(record.loss_factors.keys() & unbroken.loss_factors.keys()):
        found, expected = record.loss_factors[step], unbroken.loss_factors[step]
        if found != expected:
            raise Mismatch(f"{headline}: step {step}: the loss scale makes a factor of {found:g}, not {expected:g}")


def _check_same_weights(record: TrainerRecord, unbroken: TrainerRecord, headline: str) -> None:
    """Rank 0's, with any buffers that it lists. A tied weight that has changed its name is left to the plain run."""
    for step in sorted(record.weights.keys() & unbroken.weights.keys()):
        difference = exact.tensors_differ(record.update(step).listed, unbroken.update(step).listed)
        if difference:
            raise Mismatch(f"{headline}: step {step}: {difference}")


def _comparable(history: WeightHistory, plain: PlainRun) -> WeightHistory:
    """The steps and names that plain PyTorch has too. Every parameter must be listed under one of its names."""
    for step, weights in history.items():
        for names in plain.aliases:
            if weights.keys().isdisjoint(names):
                lacking = " or ".join(names)
                raise Mismatch(f"step {step}: weights() lacks {lacking}, and lists {list(weights)[:4]} ...")
    expected = plain.baseline.weights
    comparable = {}
    for step, weights in history.items():
        if step in expected:
            comparable[step] = {name: value for name, value in weights.items() if name in expected[step]}
    return comparable


def _first_untouched_that_moved(history: WeightHistory, plain: PlainRun) -> StepDifference | None:
    """A weight that plain PyTorch does not update in a step must keep the value that the trainer had before it."""
    previous = dict(plain.baseline.weights[0])
    for step in sorted(history):
        weights = {name: value.to(torch.float32) for name, value in history[step].items()}
        for name in sorted(plain.untouched[step] & weights.keys()):
            if not identical(weights[name], previous[name]):
                return StepDifference(step, largest_difference(name, weights[name], previous[name]))
        # A resumed trainer may list a tied weight under its other name.
        for names in plain.aliases:
            for name in weights.keys() & names:
                previous.update(dict.fromkeys(names, weights[name]))
    return None
