"""Follows the loss scale from an overflow until it rises again, which takes thousands of steps."""

from dataclasses import dataclass

from conformance import causes
from conformance.clauses.subject import Subject
from conformance.compare import expect, tally
from conformance.errors import Mismatch, settled

from .cases import Job, Overflow, Recovery, Save, Steps
from .driver import Driver
from .script import Moment
from .stand_ins import first_driver

CLAUSE = "trainer.loss-scale"
MOST_STEPS = 16_400  # the longest default interval that is known is fairseq's, 2^14
_MOST_OVERFLOWS = 4  # a library may wait for several before it lowers the scale
_STEPS_BEFORE_THE_SAVE = 5


@dataclass(frozen=True)
class Unbroken:
    """What the first stage hands to the one that resumes."""

    job: Job
    saved_after: int
    rose_at: int


def play(subject: Subject, case: Recovery) -> Unbroken | None:
    if subject.stage == 0:
        return _unbroken(subject, case)
    unbroken: Unbroken = subject.earlier
    driver = Driver(subject, unbroken.job, life=1)
    driver.load()
    rose_at = driver.repeat_step(unbroken.saved_after + 1, unbroken.rose_at)
    found = "it has not risen by then" if rose_at is None else f"it rises at step {rose_at}"
    message = (
        f"the loss scale rises at step {unbroken.rose_at}, but after a resume from step {unbroken.saved_after} {found}"
    )
    expect.that(rose_at == unbroken.rose_at, message, causes.LOST_VALUE)
    return None


def _unbroken(subject: Subject, case: Recovery) -> Unbroken | None:
    # Small updates keep thousands of steps on one batch from diverging.
    job = Job(case.seed, model="tiny", precision="float16", magnitude="small-updates")
    try:
        driver = first_driver(subject, job)
        driver.run([Moment(1, 1, Steps())])
    except Exception:
        tally.missed(CLAUSE, left_to="trainer.mixed")
        return None
    done = _lower_the_scale(driver, done=1)
    if done is None:
        tally.missed(CLAUSE, left_to="trainer.overflow")
        return None
    if case.resumed:
        driver.run([*(Moment(done + step, 1, Steps()) for step in range(1, _STEPS_BEFORE_THE_SAVE + 1)), Save()])
        done += _STEPS_BEFORE_THE_SAVE
    rose_at = driver.repeat_step(done + 1, done + MOST_STEPS)
    tally.compared()
    if rose_at is None:
        raise settled(
            Mismatch(f"the loss scale fell at an overflow, and did not rise in {MOST_STEPS:,} steps without one")
        )
    return Unbroken(driver.case, done, rose_at) if case.resumed else None


def _lower_the_scale(driver: Driver, done: int) -> int | None:
    """Returns the number of steps done by then, or None if the scale does not fall."""
    overflows = [Moment(done + step, 1, Overflow()) for step in range(1, _MOST_OVERFLOWS + 1)]
    last = Moment(overflows[-1].number + 1, 1, Steps())
    factors = driver.run([*overflows, last]).factors
    fell = factors.get(last.number, 0.0) < factors.get(overflows[0].number, 0.0)
    return last.number if fell else None
