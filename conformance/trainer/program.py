"""Runs a case stage by stage. A resume starts the next stage, in other processes that have only the folder."""

from dataclasses import dataclass, field, replace

from .. import transcript
from ..compare import tally, tolerance
from ..errors import Inapplicable, Mismatch, settled
from ..subject import Subject, trusted
from . import damage, script
from .cases import Job, Save
from .driver import Driver, Record, barrier, gathered
from .script import Moment, Stage
from .verdicts import Verdicts


@dataclass
class Progress:
    """What one stage hands to the next. `unbroken` is the same trainer's run without any resume."""

    stages: list[Stage]
    record: Record = field(default_factory=Record)
    unbroken: Record | None = None
    saving: Record | None = None  # the first stage's steps, if `unbroken` was made without its saves
    damaged: dict[str, Record] = field(default_factory=dict)  # how it went on from each damage that was accepted
    lopsided: str = ""  # the first damage that only some ranks refused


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
        return None  # the specification names no such parameters, so only silence about them is a fault


def _play(subject: Subject, case: Job, against_judge: bool) -> Progress | None:
    progress: Progress = subject.earlier or Progress(script.stages(case, subject.world_size))
    stage, is_last = progress.stages[subject.stage], subject.stage == len(progress.stages) - 1
    keeps_copy = any(one.resume and one.resume.damage == "stale" for one in progress.stages)
    if stage.resume is None:
        _start(subject, case, progress, keeps_copy)
    elif stage.resume.damage:
        _resume_damaged(subject, case, progress, stage)
    elif (driver := Driver(subject, case, subject.stage, stage.resume.order)).loads(
        not _is_plain(progress, subject.stage)
    ):
        progress.record += driver.run(stage.events, keeps_copy)
    else:
        is_last = True
    if not is_last:
        return progress
    if subject.rank == 0:
        tally.compared()
        try:
            _judge(Verdicts(subject, case, progress.stages), progress, against_judge)
        except Mismatch as mismatch:
            raise settled(mismatch) from None
    return None


def _is_plain(progress: Progress, index: int) -> bool:
    """Whether a stage finds the very checkpoint that it would have written itself."""
    before, stage = progress.stages[index - 1 : index + 1]
    orders = [one.resume.order if one.resume else "" for one in (before, stage)]
    return before.ranks == stage.ranks and orders[0] == orders[1] and not (stage.resume and stage.resume.damage)


def _start(subject: Subject, case: Job, progress: Progress, keeps_copy: bool) -> None:
    first, *later = progress.stages
    driver = Driver(subject, case)
    progress.record = driver.run(first.events, keeps_copy)
    ahead: list[Moment] = []  # as far as the run has to be repeated exactly
    repeatable = first.ranks <= tolerance.MOST_RANKS_WITH_ONE_SUM or case.precision == "float16"  # has a loss scale
    for index, stage in enumerate(later if repeatable else (), 1):
        if not _is_plain(progress, index):
            break
        ahead += stage.moments
    if any(isinstance(op, Save) for op in case.ops):
        progress.saving = progress.record + driver.run(ahead)
        progress.unbroken = Driver(subject, case).run([*first.moments, *ahead])
    elif ahead:
        progress.unbroken = progress.record + driver.run(ahead)


def _resume_damaged(subject: Subject, case: Job, progress: Progress, stage: Stage) -> None:
    assert stage.resume is not None and subject.folder is not None
    folder, ways = subject.folder / "checkpoint", []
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
        driver = Driver(subject, case, subject.stage, stage.resume.order)
        try:
            accepted = driver.loads(may_refuse=True)
        except Mismatch as mismatch:  # it is loud, and must not hide a damage that is accepted in silence
            progress.lopsided = progress.lopsided or f"at a checkpoint {words}, {mismatch}"
            continue
        if accepted:
            progress.damaged[words] = driver.run(stage.events)


def _judge(verdicts: Verdicts, progress: Progress, against_judge: bool) -> None:
    record = progress.record
    if against_judge:
        verdicts.follows_judge(record)
    if verdicts.case.identical:
        verdicts.ranks_agree(record)
    if not against_judge:
        return
    verdicts.scale_falls(record)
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
    if progress.lopsided:
        raise Mismatch(progress.lopsided)
