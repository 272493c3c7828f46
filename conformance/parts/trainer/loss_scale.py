"""Follows the loss scale from an overflow until it rises again, which takes thousands of steps."""

from dataclasses import dataclass

from conformance import causes
from conformance.clauses.subject import Subject
from conformance.compare import expect, tally
from conformance.errors import Mismatch, settled

from .cases import Job, Overflow, Recovery, Save, Steps
from .fallback import first_trainer
from .side import TrainerSide
from .timeline import PlannedStep

CLAUSE = "trainer.loss-scale"
MOST_STEPS = 16_400  # the longest default interval that is known is fairseq's, 2^14
_OVERFLOWS = 4  # a library may wait for several before it lowers the scale
_STEPS_BEFORE_THE_SAVE = 5


@dataclass(frozen=True)
class ScaleRise:
    """When the scale rose in the unbroken run. The first stage hands this to the one that resumes."""

    job: Job
    saved_after: int
    rose_at: int


def run_and_compare(subject: Subject, case: Recovery) -> ScaleRise | None:
    """Runs one stage. Returns what the next one needs, or None once the case is over."""
    if subject.stage == 0:
        return _run_unbroken(subject, case)
    _run_resumed(subject, subject.earlier)
    return None


def _run_unbroken(subject: Subject, case: Recovery) -> ScaleRise | None:
    # Small updates keep thousands of steps on one batch from diverging.
    job = Job(case.seed, model="tiny", precision="float16", magnitude="small-updates")
    try:
        trainer = first_trainer(subject, job)
        trainer.run([PlannedStep(1, 1, Steps())])
    except Exception:
        tally.missed(CLAUSE, left_to="trainer.mixed")
        return None
    steps_done = _lower_the_scale(trainer, steps_done=1)
    if steps_done is None:
        tally.missed(CLAUSE, left_to="trainer.overflow")
        return None
    if case.resumed:
        trainer.run([*_steps_after(steps_done, _STEPS_BEFORE_THE_SAVE, Steps()), Save()])
        steps_done += _STEPS_BEFORE_THE_SAVE
    rose_at = trainer.step_until_scale_rises(steps_done + 1, steps_done + MOST_STEPS)
    tally.compared()
    if rose_at is None:
        message = f"the loss scale fell at an overflow, and did not rise in {MOST_STEPS:,} steps without one"
        raise settled(Mismatch(message))
    if not case.resumed:
        return None
    return ScaleRise(trainer.case, steps_done, rose_at)


def _run_resumed(subject: Subject, unbroken: ScaleRise) -> None:
    trainer = TrainerSide(subject, unbroken.job, restarts=1)
    trainer.load()
    rose_at = trainer.step_until_scale_rises(unbroken.saved_after + 1, unbroken.rose_at)
    found = "it has not risen by then" if rose_at is None else f"it rises at step {rose_at}"
    message = (
        f"the loss scale rises at step {unbroken.rose_at}, but after a resume from step {unbroken.saved_after} {found}"
    )
    expect.that(rose_at == unbroken.rose_at, message, causes.LOST_VALUE)


def _lower_the_scale(trainer: TrainerSide, steps_done: int) -> int | None:
    """Returns the number of steps done by then, or None if the scale does not fall."""
    overflows = _steps_after(steps_done, _OVERFLOWS, Overflow())
    last = PlannedStep(overflows[-1].number + 1, 1, Steps())
    factors = trainer.run([*overflows, last]).loss_factors
    if factors.get(last.number, 0.0) < factors.get(overflows[0].number, 0.0):
        return last.number
    return None


def _steps_after(steps_done: int, count: int, op: Steps | Overflow) -> list[PlannedStep]:
    return [PlannedStep(number, 1, op) for number in range(steps_done + 1, steps_done + count + 1)]
