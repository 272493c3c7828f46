"""What any data-parallel trainer must do."""

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import FREEZINGS, LAYOUTS, MODELS, SCHEDULERS, TIES, Job, Resume, Save, Steps, optimizers_with_options
from ..judge import CaseProgress, run_and_compare


@clause(
    "trainer.step",
    "core",
    Job(),
    Job(ranks=1, optimizer="adamw"),
    *(Job(ranks=4, model=model, optimizer="momentum", ops=[Steps(3)]) for model in MODELS[1:3]),
    Job(ranks=3, model="wide", ops=[Steps(2)]),
    Job(ranks=2, optimizer="adamw", ops=[Steps(24)]),
    *(Job(ranks=2, layout=layout, optimizer="momentum", ops=[Steps(2)]) for layout in LAYOUTS),
)
def step(subject: Subject, case: Job) -> CaseProgress | None:
    """The weights follow the judge's, on 1 to 4 ranks, for sizes that the ranks do not divide, and with fewer elements
    than ranks."""
    return run_and_compare(subject, case)


@clause("trainer.accumulate", "core", Job(micro_batches=2), Job(ranks=1, micro_batches=3, optimizer="momentum"))
def accumulate(subject: Subject, case: Job) -> CaseProgress | None:
    """Several micro-batches give the update of their union."""
    return run_and_compare(subject, case)


@clause("trainer.clip", "core", Job(clip=True), Job(ranks=2, clip=True, micro_batches=2, groups="partial"))
def clip(subject: Subject, case: Job) -> CaseProgress | None:
    """Clipping uses the norm of the whole mean gradient, whether or not it reaches the limit."""
    return run_and_compare(subject, case)


@clause(
    "trainer.groups",
    "core",
    Job(groups="two", optimizer="momentum"),
    *(Job(ranks=2, groups="partial", frozen=frozen, optimizer="adamw") for frozen in FREEZINGS),
    Job(ranks=2, frozen="listed", optimizer="momentum"),
)
def groups(subject: Subject, case: Job) -> CaseProgress | None:
    """Each group has its own options. What is frozen or in no group does not move."""
    return run_and_compare(subject, case)


@clause(
    "trainer.options",
    "core",
    *(Job(ranks=2, optimizer=optimizer, option=option) for optimizer, option in optimizers_with_options()),
    *(Job(ranks=2, optimizer="momentum", option=option, groups="two") for option in ("maximize", "nesterov")),
)
def options(subject: Subject, case: Job) -> CaseProgress | None:
    """Each option of the optimizer that is accepted has the effect that it has in `torch.optim`, in a group too. One
    that is not given has the default of `torch.optim`."""
    return run_and_compare(subject, case)


@clause(
    "trainer.schedule",
    "core",
    Job(scheduler="warm-up"),
    *(Job(ranks=2, scheduler=kind, micro_batches=2, optimizer="momentum", ops=[Steps(6)]) for kind in SCHEDULERS),
)
def schedule(subject: Subject, case: Job) -> CaseProgress | None:
    """The scheduler advances once for each update, whatever the ranks and micro-batches."""
    return run_and_compare(subject, case)


@clause(
    "trainer.tied",
    "core",
    Job(tied="first-name"),
    *(Job(ranks=2, tied=tie, groups="two", clip=True) for tie in TIES),
)
def tied(subject: Subject, case: Job) -> CaseProgress | None:
    """A tied weight stays tied, is stepped once, and counts once in the norm."""
    return run_and_compare(subject, case)


@clause("trainer.mode", "core", Job(modal=True), Job(ranks=1, modal=True, micro_batches=2))
def mode(subject: Subject, case: Job) -> CaseProgress | None:
    """A model that comes in training mode is trained in it: dropout is on, and batch normalisation uses the batch."""
    return run_and_compare(subject, case)


@clause(
    "trainer.resume",
    "core",
    Job(optimizer="adamw", ops=[Steps(2), Resume(), Steps(2)]),
    Job(ranks=2, optimizer="momentum", ops=[Resume(), Steps(3)]),
    Job(ranks=2, optimizer="adamw", scheduler="halving", ops=[Steps(1), Save(), Steps(2), Resume(), Steps(3)]),
    Job(ranks=2, optimizer="amsgrad", scheduler="warm-up", ops=[Steps(1), Resume(), Steps(2), Resume(), Steps(3)]),
    Job(ranks=2, optimizer="adamw", scheduler="halving", ops=[Steps(1), Resume(), Resume(), Steps(3)]),
    Job(ranks=1, optimizer="adamw", ops=[Steps(9), Save(), Steps(1), Resume(), Steps(1)]),  # "10" sorts before "9"
    Job(ranks=2, optimizer="adamw", layout="transposed", ops=[Steps(1), Resume(), Steps(1)]),
    Job(ranks=2, modal=True, ops=[Steps(1), Save(), Steps(1), Resume(), Steps(1)]),
)
def resume(subject: Subject, case: Job) -> CaseProgress | None:
    """Saving does not change the run. Other processes that have only the folder go on exactly: before the first step,
    early, late and twice in a row."""
    return run_and_compare(subject, case)


@clause(
    "trainer.buffers",
    "core",
    Job(running=True, ops=[Steps(2), Resume(), Steps(2)]),
    Job(
        ranks=1, running=True, micro_batches=2, ops=[Steps(1), Save(), Steps(1), Resume(), Steps(1), Resume(), Steps(1)]
    ),
)
def buffers(subject: Subject, case: Job) -> CaseProgress | None:
    """Buffers keep what a forward writes to them. The persistent ones come back in a resume."""
    return run_and_compare(subject, case)


@clause(
    "trainer.ranks",
    "core",
    Job(identical=True),
    Job(ranks=4, identical=True, optimizer="adamw", micro_batches=2, clip=True),
    Job(ranks=2, identical=True, layout="transposed", ops=[Steps(2)]),
)
def ranks(subject: Subject, case: Job) -> CaseProgress | None:
    """All ranks report the same weights after every step."""
    return run_and_compare(subject, case, only_ranks=True)
