"""Runs a case stage by stage. A resume starts the next stage, in other processes that have only the folder."""

from dataclasses import dataclass, field, replace

from conformance.causes import Cause
from conformance.clauses import transcript
from conformance.clauses.subject import Subject, trusted
from conformance.compare import tally, tolerance
from conformance.errors import Inapplicable, Mismatch, about_saved_state, settled

from . import damage, script
from .cases import Job, Save, Steps
from .driver import Driver, Record, barrier, gathered
from .script import Moment, Stage
from .stand_ins import first_driver
from .verdicts import Verdicts


@dataclass
class Progress:
    """What one stage hands to the next. `unbroken` is the same trainer's run without any resume."""

    case: Job  # with the optimizer that the library offers
    stages: list[Stage]
    record: Record = field(default_factory=Record)
    unbroken: Record | None = None
    saving: Record | None = None  # the first stage's steps, if `unbroken` was made without its saves
    damaged: dict[str, Record] = field(default_factory=dict)  # how it went on from each damage that was accepted
    bad_refusal: tuple[str, Cause] | None = None  # the first damage at which the load raised, but not as a refusal


def play(subject: Subject, case: Job, against_judge: bool = True) -> Progress | None:
    """Returns what the next stage needs, or None once the case is over and judged."""
    case = case.effective()
    try:
        return _play(subject, case, against_judge)
    except (Mismatch, Inapplicable):
        raise
    except Exception:
        if not case.layout:
            raise
        tally.refused()
        return None  # the specification names no such parameters, so only silence about them is a fault


def _play(subject: Subject, case: Job, against_judge: bool) -> Progress | None:
    progress: Progress = subject.earlier or Progress(case, script.stages(case, subject.world_size))
    stage, is_last = progress.stages[subject.stage], subject.stage == len(progress.stages) - 1
    keeps_copy = any(one.resume and one.resume.damage == "stale" for one in progress.stages)
    if stage.resume is None:
        _start(subject, progress, keeps_copy)
    elif stage.resume.damage:
        _resume_damaged(subject, progress, stage)
    else:
        driver = Driver(subject, progress.case, subject.stage, stage.resume.order)
        changes = _changes(progress, subject.stage)
        if not changes:
            driver.load()
        if changes and driver.refuses_load():
            _count_refusal(subject, progress, stage)
            is_last = True
        else:
            progress.record += driver.run(stage.events, keeps_copy)
    if not is_last:
        return progress
    if subject.rank == 0:
        tally.compared()
        try:
            _judge(Verdicts(subject, progress.case, progress.stages), progress, against_judge)
        except Mismatch as mismatch:
            raise settled(mismatch) from None
    return None


def _changes(progress: Progress, index: int) -> list[str]:
    """The clauses of what sets a stage's checkpoint apart from one that it would have written itself."""
    before, stage = progress.stages[index - 1 : index + 1]
    orders = [one.resume.order if one.resume else "" for one in (before, stage)]
    changed = {
        "trainer.reshard": before.ranks != stage.ranks,
        "trainer.reorder": orders[0] != orders[1],
        "trainer.damaged": bool(stage.resume and stage.resume.damage),
    }
    return [clause for clause, holds in changed.items() if holds]


def _count_refusal(subject: Subject, progress: Progress, stage: Stage) -> None:
    """An exception is a refusal only if the same trainer loads a sound checkpoint of its own size."""
    assert stage.resume is not None
    transcript.remark("That was refused. A checkpoint of its own must load:")
    saver = Driver(subject, progress.case, subject.stage, stage.resume.order, folder="sound")
    saver.run([Moment(1, stage.ranks, Steps()), Save()])
    Driver(subject, progress.case, subject.stage, stage.resume.order, folder="sound").load()
    changes = _changes(progress, subject.stage)
    tally.refused(changes[0] if len(changes) == 1 else "")


def _start(subject: Subject, progress: Progress, keeps_copy: bool) -> None:
    first, *later = progress.stages
    driver = first_driver(subject, progress.case)
    case = progress.case = driver.case
    progress.record = driver.run(first.events, keeps_copy)
    ahead: list[Moment] = []  # as far as the run has to be repeated exactly
    repeatable = first.ranks <= tolerance.MOST_RANKS_WITH_ONE_SUM or case.precision == "float16"  # has a loss scale
    for index, stage in enumerate(later if repeatable else (), 1):
        if _changes(progress, index):
            break
        ahead += stage.moments
    if any(isinstance(op, Save) for op in case.ops):
        progress.saving = progress.record + driver.run(ahead)
        progress.unbroken = Driver(subject, case).run([*first.moments, *ahead])
    elif ahead:
        progress.unbroken = progress.record + driver.run(ahead)


def _resume_damaged(subject: Subject, progress: Progress, stage: Stage) -> None:
    assert stage.resume is not None and subject.folder is not None
    folder, ways, refused_some = subject.folder / "checkpoint", [], False
    if subject.rank == 0:
        with trusted():
            files = damage.read(folder)
            ways = damage.damaged(files, stage.resume.damage, damage.read(folder.with_name("earlier")))
            ways = ways or [("in which nothing lends itself to that damage", files)]
    for index, words in enumerate(gathered([words for words, _ in ways])[0]):
        if subject.rank == 0:
            with trusted():
                damage.write(folder, ways[index][1])
        barrier()
        transcript.remark(f"A checkpoint {words}.")
        driver = Driver(subject, progress.case, subject.stage, stage.resume.order)
        try:
            refused = driver.refuses_load()
        except Mismatch as mismatch:  # it is loud, and must not hide a damage that is accepted in silence
            progress.bad_refusal = progress.bad_refusal or (f"at a checkpoint {words}, {mismatch}", mismatch.cause)
            continue
        if refused:
            refused_some = True
        else:
            progress.damaged[words] = driver.run(stage.events)
    if refused_some:
        _count_refusal(subject, progress, stage)


def _judge(verdicts: Verdicts, progress: Progress, against_judge: bool) -> None:
    record = progress.record
    if against_judge:
        verdicts.follows_judge(record)
    if verdicts.case.identical:
        verdicts.ranks_agree(record)
    if not against_judge:
        return
    verdicts.scale_falls(record)
    with about_saved_state():
        _judge_checkpoints(verdicts, progress)


def _judge_checkpoints(verdicts: Verdicts, progress: Progress) -> None:
    record = progress.record
    if progress.saving and progress.unbroken:
        verdicts.repeats(progress.saving, progress.unbroken, "saving changed the run", after_load=False)
    if progress.unbroken:
        verdicts.repeats(record, progress.unbroken, "the resumed run is not the unbroken one", after_load=True)
    for words, later in progress.damaged.items():
        try:
            verdicts.goes_on_from_a_save(record, later)
            verdicts.ranks_agree(later if verdicts.case.identical else replace(later, others={}))
        except Mismatch as mismatch:
            raise Mismatch(f"a checkpoint {words} was accepted, and then: {mismatch}", mismatch.errors) from None
    if progress.bad_refusal:
        message, cause = progress.bad_refusal
        raise Mismatch(message, cause=cause)
