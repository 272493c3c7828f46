"""What users of a trainer take for granted beyond the core."""

from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from .. import loss_scale
from ..cases import (
    BY_PIECE,
    BY_STEP,
    DAMAGES,
    MAGNITUDES,
    OPTIMIZERS,
    ORDERS,
    Job,
    Overflow,
    Recovery,
    Resume,
    Save,
    Steps,
    Surge,
    optimizers_with_options,
)
from ..judge import CaseProgress, run_and_compare
from . import core  # noqa: F401  (its clauses come first)

_STATEFUL: dict[str, Any] = {"optimizer": "adamw", "scheduler": "warm-up"}
_FLOAT16: dict[str, Any] = {"precision": "float16", "identical": True}


@clause(
    "trainer.optimizers",
    "strict",
    *(Job(ranks=1, no_stand_in=True, optimizer=optimizer, ops=[Steps()]) for optimizer in (*OPTIMIZERS, "adam")),
    *(
        Job(ranks=1, no_stand_in=True, optimizer=optimizer, option=option, ops=[Steps()])
        for optimizer, option in optimizers_with_options()
    ),
)
def optimizers(subject: Subject, case: Job) -> CaseProgress | None:
    """`SGD`, `Adam`, `AdamW` and `Adagrad` are offered, with all of their options but `capturable` and
    `differentiable`."""
    return run_and_compare(subject, case)


@clause(
    "trainer.start",
    "strict",
    Job(apart=True),
    Job(ranks=2, apart=True, frozen="unlisted", groups="partial"),
    Job(ranks=2, apart=True, ops=[Resume(), Steps(2)]),
)
def start(subject: Subject, case: Job) -> CaseProgress | None:
    """Ranks that start apart all train rank 0's weights."""
    return run_and_compare(subject, case)


@clause(
    "trainer.unused",
    "strict",
    Job(branches=BY_STEP, optimizer="momentum", ops=[Steps(6)]),
    Job(branches=BY_PIECE, optimizer="adamw", micro_batches=2),
    Job(ranks=2, branches=BY_STEP, optimizer="adamw", ops=[Steps(2), Resume(), Steps(4)]),
    Job(ranks=4, model="tiny", branches=BY_STEP, scheduler="warm-up", ops=[Steps(6)]),
)
def unused(subject: Subject, case: Job) -> CaseProgress | None:
    """A parameter that no rank used is skipped, as in `torch.optim`. One that some used gets the mean."""
    return run_and_compare(subject, case)


@clause(
    "trainer.uneven",
    "strict",
    Job(items="uneven"),
    Job(ranks=2, items="empty"),
    Job(ranks=1, items="uneven", micro_batches=2),
    Job(ranks=3, items="empty", micro_batches=2),
    Job(ranks=2, items="empty", micro_batches=2, branches=BY_PIECE, optimizer="momentum"),
)
def uneven(subject: Subject, case: Job) -> CaseProgress | None:
    """With `count`, every item weighs the same, also when a piece has none."""
    return run_and_compare(subject, case)


@clause(
    "trainer.mixed",
    "strict",
    *(Job(ranks=2, precision="bfloat16", magnitude=magnitude) for magnitude in ("", *MAGNITUDES)),
    *(Job(ranks=2, precision="float16", magnitude=magnitude) for magnitude in ("", *MAGNITUDES)),
    Job(ranks=2, precision="float16", clip=True, micro_batches=2),
    Job(ranks=2, precision="bfloat16", magnitude="small-updates", ops=[Steps(2), Resume(), Steps(2)]),
    Job(precision="float16", ops=[Steps(1), Surge(), Surge(), Resume(), Steps(1), Surge(), Steps(1)]),
)
def mixed(subject: Subject, case: Job) -> CaseProgress | None:
    """In 16 bits it stays within that round-off, loses no small update, and resumes with its loss scale."""
    return run_and_compare(subject, case)


@clause(
    "trainer.overflow",
    "strict",
    Job(**_FLOAT16, ops=[Steps(1), Overflow(rank=1), Steps(2)]),
    Job(ranks=2, **_FLOAT16, **_STATEFUL, ops=[Overflow(value="nan"), Steps(1), Overflow(1, element=0), Steps(2)]),
    Job(
        ranks=3,
        **_FLOAT16,
        micro_batches=2,
        clip=True,
        ops=[Overflow(2, 0, "-inf", -1), Overflow(0, 1, "nan", 5), Steps(2)],
    ),
)
def overflow(subject: Subject, case: Job) -> CaseProgress | None:
    """In `float16`, a gradient that is not finite on one rank skips the update on all, and only the loss scale
    changes."""
    return run_and_compare(subject, case)


@clause("trainer.loss-scale", "strict", Recovery())
def recovery(subject: Subject, case: Recovery) -> loss_scale.ScaleRise | None:
    """A loss scale that fell rises again within 16,400 steps without an overflow. A resume does not change when."""
    return loss_scale.run_and_compare(subject, case)


@clause(
    "trainer.reshard",
    "strict",
    *(
        Job(ranks=before, **_STATEFUL, ops=[Steps(2), Resume(after), Steps(2)])
        for before, after in ((2, 1), (1, 2), (2, 3), (3, 2), (2, 4), (4, 2))
    ),
    Job(ranks=2, **_STATEFUL, ops=[Steps(1), Resume(1), Steps(1), Resume(2), Steps(2)]),
    Job(ranks=2, **_STATEFUL, ops=[Steps(1), Resume(1), Steps(1), Resume(), Steps(2)]),  # over a larger world's save
)
def reshard(subject: Subject, case: Job) -> CaseProgress | None:
    """A checkpoint of another world size goes on as the judge does, or is refused."""
    return run_and_compare(subject, case)


@clause(
    "trainer.reorder",
    "strict",
    *(Job(optimizer="adamw", ops=[Steps(2), Resume(order=order), Steps(2)]) for order in ORDERS),
    Job(ranks=2, optimizer="momentum", tied="first-name", ops=[Steps(2), Resume(order="swapped"), Steps(2)]),
)
def reorder(subject: Subject, case: Job) -> CaseProgress | None:
    """A checkpoint of a model that declares its parameters in another order goes on as the judge does, or is
    refused."""
    return run_and_compare(subject, case)


@clause(
    "trainer.damaged",
    "strict",
    *(Job(ranks=2, **_STATEFUL, ops=[Steps(1), Save(), Steps(1), Resume(damage=kind), Steps(2)]) for kind in DAMAGES),
    Job(optimizer="momentum", ops=[Steps(2), Resume(damage="missing"), Steps(2)]),
)
def damaged(subject: Subject, case: Job) -> CaseProgress | None:
    """A checkpoint with a file missing, cut short, exchanged for another rank's or left from an earlier save goes on as
    the judge does, or is refused."""
    return run_and_compare(subject, case)
