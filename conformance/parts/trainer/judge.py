"""Runs a case stage by stage, and compares at the end.

The clause runner calls `run_and_compare` once for each stage. A resume starts the next stage, in other processes that
have only the folder.
"""

from dataclasses import dataclass, field

from conformance.causes import Cause
from conformance.clauses import transcript
from conformance.clauses.subject import Subject, trusted
from conformance.compare import tally
from conformance.errors import Inapplicable, Mismatch, about_saved_state, settled
from conformance.training.round_off import MOST_EXACT_RANKS

from . import damage, timeline
from .cases import Job, Save, Steps
from .comparisons import TrainerComparisons
from .fallback import first_trainer
from .record import TrainerRecord
from .side import CHECKPOINT, EARLIER_CHECKPOINT, TrainerSide, all_gather, barrier
from .timeline import PlannedStep, Stage


@dataclass
class CaseProgress:
    """What one stage hands to the next.

    Attributes:
        case: With an optimizer that the library offers.
        stages: All of the case's.
        record: Of the stages so far.
        unbroken: The same steps with no resume, as far as a resume must repeat them exactly.
        with_saves: The first trainer's own steps, if `unbroken` comes from a second one that does not save.
        after_damage: How the run went on from each damaged checkpoint that was loaded, by its description.
        bad_refusal: The message and cause of the first damage at which the load raised, but not as a refusal.
    """

    case: Job
    stages: list[Stage]
    record: TrainerRecord = field(default_factory=TrainerRecord)
    unbroken: TrainerRecord | None = None
    with_saves: TrainerRecord | None = None
    after_damage: dict[str, TrainerRecord] = field(default_factory=dict)
    bad_refusal: tuple[str, Cause] | None = None

    @property
    def needs_earlier_save(self) -> bool:
        return any(stage.damage == "stale" for stage in self.stages)


def run_and_compare(subject: Subject, case: Job, only_ranks: bool = False) -> CaseProgress | None:
    """Runs one stage. Returns what the next one needs, or None once the case is over and has been compared.

    With `only_ranks`, the ranks are compared with each other and with nothing else.
    """
    case = case.effective()
    progress: CaseProgress = subject.earlier or CaseProgress(case, timeline.stages(case, subject.world_size))
    try:
        goes_on = _run_stage(subject, progress)
        if goes_on and subject.stage < len(progress.stages) - 1:
            return progress
        if subject.rank == 0:
            tally.compared()
            try:
                _compare(subject, progress, only_ranks)
            except Mismatch as mismatch:
                raise settled(mismatch) from None
    except (Mismatch, Inapplicable):
        raise
    except Exception:
        if not case.layout:
            raise
        tally.refused()  # a trainer may raise at unusual parameters, as long as it does not train them wrongly
    return None


def _compare(subject: Subject, progress: CaseProgress, only_ranks: bool) -> None:
    comparisons = TrainerComparisons(subject, progress.case, progress.stages)
    if not only_ranks:
        comparisons.check_against_plain(progress.record)
    if progress.case.identical:
        comparisons.check_ranks_agree(progress.record)
    if only_ranks:
        return
    comparisons.check_scale_falls(progress.record)
    with about_saved_state():
        if progress.with_saves and progress.unbroken:
            comparisons.check_saving_changes_nothing(progress.with_saves, progress.unbroken)
        if progress.unbroken:
            comparisons.check_resume_is_exact(progress.record, progress.unbroken)
        _compare_after_damage(comparisons, progress)


def _compare_after_damage(comparisons: TrainerComparisons, progress: CaseProgress) -> None:
    for description, after in progress.after_damage.items():
        try:
            comparisons.check_resumed_from_either_save(progress.record, after)
            if progress.case.identical:
                comparisons.check_ranks_agree(after)
        except Mismatch as mismatch:
            message = f"a checkpoint {description} was accepted, and then: {mismatch}"
            raise Mismatch(message, mismatch.errors) from None
    if progress.bad_refusal:
        message, cause = progress.bad_refusal
        raise Mismatch(message, cause=cause)


def _run_stage(subject: Subject, progress: CaseProgress) -> bool:
    """Returns False if the trainer has refused the checkpoint, which ends the case."""
    stage = progress.stages[subject.stage]
    if stage.resume is None:
        _run_first_stage(subject, progress)
        return True
    if stage.damage:
        _resume_from_each_damage(subject, progress, stage)
        return True
    trainer = TrainerSide(subject, progress.case, subject.stage, stage.order)
    if not _clauses_that_allow_refusal(progress.stages, subject.stage):
        trainer.load()
    elif trainer.refuses_load():
        _confirm_refusal(subject, progress, stage)
        return False
    progress.record += trainer.run(stage.events, progress.needs_earlier_save)
    return True


def _run_first_stage(subject: Subject, progress: CaseProgress) -> None:
    """The first trainer then goes on with the later stages' steps, which gives the unbroken run."""
    first = progress.stages[0]
    trainer = first_trainer(subject, progress.case)
    progress.case = trainer.case
    progress.record = trainer.run(first.events, progress.needs_earlier_save)
    later_steps = _steps_to_repeat_exactly(progress)
    if any(isinstance(op, Save) for op in progress.case.ops):
        progress.with_saves = progress.record + trainer.run(later_steps)
        progress.unbroken = TrainerSide(subject, progress.case).run([*first.steps, *later_steps])
    elif later_steps:
        progress.unbroken = progress.record + trainer.run(later_steps)


def _steps_to_repeat_exactly(progress: CaseProgress) -> list[PlannedStep]:
    """Those of the later stages, up to the first whose checkpoint is damaged or comes from another set-up."""
    has_exact_weights = progress.stages[0].ranks <= MOST_EXACT_RANKS
    has_loss_scale = progress.case.precision == "float16"
    if not has_exact_weights and not has_loss_scale:
        return []
    steps = []
    for index in range(1, len(progress.stages)):
        if _clauses_that_allow_refusal(progress.stages, index):
            break
        steps += progress.stages[index].steps
    return steps


def _clauses_that_allow_refusal(stages: list[Stage], index: int) -> list[str]:
    """One for each way in which a stage's checkpoint differs from one that it would have written itself."""
    previous, stage = stages[index - 1], stages[index]
    clauses = []
    if stage.ranks != previous.ranks:
        clauses.append("trainer.reshard")
    if stage.order != previous.order:
        clauses.append("trainer.reorder")
    if stage.damage:
        clauses.append("trainer.damaged")
    return clauses


def _confirm_refusal(subject: Subject, progress: CaseProgress, stage: Stage) -> None:
    """An exception is a refusal only if the same trainer loads a sound checkpoint of its own size."""
    transcript.remark("That was refused. A checkpoint of its own must load:")
    saver = TrainerSide(subject, progress.case, subject.stage, stage.order, folder="sound")
    saver.run([PlannedStep(1, stage.ranks, Steps()), Save()])
    TrainerSide(subject, progress.case, subject.stage, stage.order, folder="sound").load()
    clauses = _clauses_that_allow_refusal(progress.stages, subject.stage)
    tally.refused(clauses[0] if len(clauses) == 1 else "")


def _resume_from_each_damage(subject: Subject, progress: CaseProgress, stage: Stage) -> None:
    """Rank 0 damages the files, and all ranks then try to load them."""
    assert subject.folder is not None
    variants = []
    if subject.rank == 0:
        with trusted():
            files = damage.read(subject.folder / CHECKPOINT)
            variants = damage.variants(files, stage.damage, damage.read(subject.folder / EARLIER_CHECKPOINT))
        if not variants:
            variants = [("with no file that this damage applies to", files)]
    descriptions = all_gather([description for description, _ in variants])[0]

    has_refused = False
    for index, description in enumerate(descriptions):
        if subject.rank == 0:
            with trusted():
                damage.write(subject.folder / CHECKPOINT, variants[index][1])
        barrier()
        transcript.remark(f"A checkpoint {description}.")
        trainer = TrainerSide(subject, progress.case, subject.stage, stage.order)
        try:
            refuses = trainer.refuses_load()
        except Mismatch as mismatch:  # it is reported last, so that it cannot hide a damage that is silently accepted
            if progress.bad_refusal is None:
                progress.bad_refusal = (f"at a checkpoint {description}, {mismatch}", mismatch.cause)
            continue
        if refuses:
            has_refused = True
        else:
            progress.after_damage[description] = trainer.run(stage.events)
    if has_refused:
        _confirm_refusal(subject, progress, stage)
