"""What a user takes for granted in a named optimizer, and PyTorch's own gets wrong."""

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import GLUES, TWO_GROUPS, Param, Program
from ..judge import play
from ..operations import (
    AddGroup,
    AddInvalid,
    CheckpointHooks,
    Copy,
    InitState,
    LoadAhead,
    LoadBothNames,
    LoadDamaged,
    LoadReshaped,
    LoadTooEarly,
    LoadUnmatched,
    Look,
    ReadDefaults,
    Resume,
    ScaledSteps,
    Schedule,
    SetOption,
    Step,
    StepHooks,
    ZeroGrad,
)
from ..operations.protocol import CLEARINGS, EDITS
from ..operations.refusals import MISMATCHES, RESHAPES, STRANGERS
from ..side import COPIES
from .core import SPARES

_TIED = [Param("embed", alias="head"), Param("bias")]


@clause("named.groups.generator", "strict", Program(in_generator=True, **TWO_GROUPS))
def group_generator(subject: Subject, case: Program) -> None:
    """`param_groups` may be a generator."""
    play(subject, case)


@clause(
    "named.groups.add-atomic",
    "strict",
    *(
        Program(
            optimizer="PlainNumbers" if flaw == "option" else "Adam",
            atomic_adds=True,
            ops=[Step(), AddInvalid(flaw, 0, 2), Step(), AddGroup(1), AddGroup(), Step(), Resume()],
            **SPARES,
        )
        for flaw in ("repeated", "foreign", "non-tensor", "no-params", "option")
    ),
)
def add_is_atomic(subject: Subject, case: Program) -> None:
    """A refused `add_param_group` changes nothing."""
    play(subject, case)


@clause(
    "named.load.live-groups",
    "strict",
    Program(optimizer="Momentum", live_groups=True, ops=[Step(), Resume(), SetOption(options={"lr": 0.0})]),
    Program(live_groups=True, ops=[Schedule(), Step(), Resume(shuffle=True), Step()], **TWO_GROUPS),
)
def live_groups(subject: Subject, case: Program) -> None:
    """After a load, `param_groups` shows the loaded options, keeps its order and still steers the step."""
    play(subject, case)


@clause(
    "named.load.stateless",
    "strict",
    *(Program(optimizer="SGD", stateless=True, ops=[Step(), Resume(reorder=r)], **TWO_GROUPS) for r in (False, True)),
    Program(optimizer="SGD", stateless=True, ops=[Step(), Look(), Resume(), Look(), Resume(rewind=True)]),
    Program(stateless=True, ops=[Step(skip=[0]), Look(), Resume()]),
)
def stateless(subject: Subject, case: Program) -> None:
    """An optimizer without state (plain SGD) loads its own checkpoint. The empty entry that reading `state` leaves for
    a parameter counts as no state."""
    play(subject, case)


@clause(
    "named.load.precision",
    "strict",
    Program(optimizer="MasterWeights", params=[Param(dtype="bfloat16")], precision=True, ops=[Step(), Resume()]),
    Program(optimizer="NAdam", params=[Param(dtype="float16")], precision=True, ops=[Step(2), Resume()]),
    # A count that bfloat16 cannot hold.
    Program(params=[Param(dtype="bfloat16")], precision=True, ops=[Step(257), Resume()]),
    Program(optimizer="Containers", precision=True, ops=[Step(2), Resume(again=True)]),
    Program(optimizer="SparseMomentum", precision=True, ops=[Step(2), Resume(), Step(4)]),
)
def precision(subject: Subject, case: Program) -> None:
    """State keeps its type, dtype and value, whatever the parameter's dtype, where saved and live state have the same
    dtype."""
    play(subject, case)


@clause(
    "named.load.group-identity",
    "strict",
    *(
        Program(
            params=[Param("a"), Param("b"), Param(f"a{glue}b", group=1)],
            groups=[{"lr": 0.2}, {}],
            identity=True,
            ops=[Step(), Resume(shuffle=True)],
        )
        for glue in GLUES
    ),
    Program(params=[Param(group=1)], groups=[{"lr": 0.2}, {}, {"lr": 0.3}], identity=True, ops=[Step(), Resume()]),
    Program(params=[Param("")], groups=[{"lr": 0.2}, {"lr": 0.3}], identity=True, ops=[Step(), Resume(reorder=True)]),
    Program(ops=[Step(), Resume(unsorted=True)], **TWO_GROUPS),
)
def group_identity(subject: Subject, case: Program) -> None:
    """A group is identified by its set of names, whatever characters they hold. Several empty groups match in order."""
    play(subject, case)


@clause(
    "named.init-state.pure",
    "strict",
    *(
        Program(optimizer=name, options={"weight_decay": 0.1}, ops=[InitState()])
        for name in ("Adam", "Momentum", "SGD", "ASGD")
    ),
    Program(ops=[Step(skip=[0]), InitState(twice=True)]),
    Program(optimizer="NAdam", ops=[Step(skip=[1]), InitState()]),
    Program(params=[Param(masked=True)], ops=[InitState()]),
)
def init_state_is_pure(subject: Subject, case: Program) -> None:
    """`init_state()` changes no weight, no existing gradient and no existing state. It may leave zeros where a gradient
    was `None`. For the eight registry algorithms (SGD undampened, `eps` > 0 in the parameter's dtype, options unchanged
    until the first step) training, from `zero_grad()` on, then goes as without the call."""
    play(subject, case)


@clause(
    "named.protocol",
    "strict",
    *(Program(params=SPARES["params"], groups=[{}], ops=[Step(), ZeroGrad(how)]) for how in CLEARINGS),
    Program(ops=[ReadDefaults()], **TWO_GROUPS),
    *(Program(ops=[Schedule(), StepHooks(raising)]) for raising in (False, True)),
    *(
        Program(live_groups=True, ops=[Step(), CheckpointHooks(edit, edit == "wrapped")], **TWO_GROUPS)
        for edit in EDITS
    ),
    *(Program(ops=[Schedule(), Step(), Copy(how)], **TWO_GROUPS) for how in COPIES),
    Program(ops=[Step(), Schedule(momentum="one-cycle-momentum")], **TWO_GROUPS),
    Program(ops=[Step(), Resume(), ScaledSteps()]),
    Program(options={"fused": True}, ops=[ScaledSteps()]),  # a fused step unscales by itself
    Program(ops=[StepHooks(), InitState()]),
)
def protocol(subject: Subject, case: Program) -> None:
    """`zero_grad`, `defaults`, the six hook kinds, pickle, deepcopy, OneCycleLR and GradScaler work."""
    play(subject, case)


@clause(
    "named.load.scheduler-order",
    "strict",
    *(
        Program(ops=[schedule, Step(2), Resume(before_scheduler=True)], **TWO_GROUPS)
        for schedule in (Schedule(), Schedule("one-cycle"), Schedule("swa"), Schedule(momentum="cyclic-momentum"))
    ),
    Program(ops=[Schedule("swa"), Step(), Resume(before_scheduler=True, after_warm_up=True)]),
)
def scheduler_order(subject: Subject, case: Program) -> None:
    """A checkpoint taken under a scheduler loads before or after the new scheduler is built."""
    play(subject, case)


@clause(
    "named.tied",
    "strict",
    Program(params=_TIED),
    Program(params=_TIED, groups=[{}], listed_twice=True),
    *(
        Program(params=_TIED, ops=[Step(), resume])
        for resume in (Resume(), Resume(by_alias=True), Resume(reorder=True))
    ),
    Program(params=_TIED, ops=[Step(), LoadBothNames()]),
    *(Program(params=_TIED, copied=how, ops=[Step(), Resume(by_alias=True)]) for how in COPIES),
)
def tied(subject: Subject, case: Program) -> None:
    """A parameter under two names is stepped once, and its state loads under either name."""
    play(subject, case)


@clause(
    "named.load.shape",
    "strict",
    *(Program(ops=[Step(), LoadReshaped(how, 1)]) for how in RESHAPES),
)
def shape(subject: Subject, case: Program) -> None:
    """Refuses state of another shape (`ValueError`)."""
    play(subject, case)


@clause(
    "named.load.unmatched",
    "strict",
    *(Program(ops=[Step(), LoadUnmatched(kind, 1)], **TWO_GROUPS) for kind in STRANGERS[:-1]),
    Program(ops=[Step(), LoadUnmatched("ungrouped"), LoadUnmatched()], **SPARES),
)
def unmatched(subject: Subject, case: Program) -> None:
    """Checkpoint names or groups that match nothing draw a warning or a refusal."""
    play(subject, case)


@clause(
    "named.load.missing-state", "strict", *(Program(ops=[Step(), LoadAhead(at, overwritten=at == 0)]) for at in (1, 0))
)
def missing_state(subject: Subject, case: Program) -> None:
    """Checkpoint state for a parameter that has none here is loaded, or refused."""
    play(subject, case)


@clause(
    "named.load.atomic",
    "strict",
    *(
        Program(
            atomic_loads=True, ops=[Step(), LoadDamaged(flaw, -1, 0 if flaw.endswith("option") else -1)], **TWO_GROUPS
        )
        for flaw in MISMATCHES
    ),
    *(
        Program(atomic_loads=True, ops=[Step(), op], **TWO_GROUPS)
        for op in (LoadReshaped(target=-1), LoadTooEarly(), LoadAhead(1, damaged=True))
    ),
)
def atomic(subject: Subject, case: Program) -> None:
    """A refused load changes nothing."""
    play(subject, case)
