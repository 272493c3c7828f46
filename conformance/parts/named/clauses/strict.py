"""What a user takes for granted in a named optimizer, and PyTorch's own gets wrong."""

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import SEPARATORS, TWO_GROUPS, Op, Param, Program
from ..judge import run_and_compare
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
from ..operations.protocol import HOOK_EDITS, ZERO_GRAD_ARGUMENTS
from ..operations.refusals import CHECKPOINT_FLAWS, RESHAPES
from ..operations.unmatched import UNMATCHED_KINDS
from ..source import COPIES
from .core import SOME_UNGROUPED

_TIED = [Param("embed", alias="head"), Param("bias")]


@clause("named.groups.generator", "strict", Program(in_generator=True, **TWO_GROUPS))
def group_generator(subject: Subject, case: Program) -> None:
    """`param_groups` may be a generator."""
    run_and_compare(subject, case)


def _refused_add(flaw: str, optimizer: str = "Adam") -> Program:
    ops = [Step(), AddInvalid(flaw, 0, 2), Step(), AddGroup(1), AddGroup(), Step(), Resume()]
    return Program(optimizer=optimizer, atomic_adds=True, ops=ops, **SOME_UNGROUPED)


@clause(
    "named.groups.add-atomic",
    "strict",
    _refused_add("repeated"),
    _refused_add("foreign"),
    _refused_add("non-tensor"),
    _refused_add("no-params"),
    _refused_add("option", optimizer="PlainNumbers"),
)
def add_is_atomic(subject: Subject, case: Program) -> None:
    """A refused `add_param_group` changes nothing."""
    run_and_compare(subject, case)


@clause(
    "named.load.live-groups",
    "strict",
    Program(optimizer="Momentum", live_groups=True, ops=[Step(), Resume(), SetOption(options={"lr": 0.0})]),
    Program(live_groups=True, ops=[Schedule(), Step(), Resume(shuffle=True), Step()], **TWO_GROUPS),
)
def live_groups(subject: Subject, case: Program) -> None:
    """After a load, `param_groups` shows the loaded options, keeps its order and still steers the step."""
    run_and_compare(subject, case)


@clause(
    "named.load.stateless",
    "strict",
    Program(optimizer="SGD", stateless=True, ops=[Step(), Resume()], **TWO_GROUPS),
    Program(optimizer="SGD", stateless=True, ops=[Step(), Resume(reorder=True)], **TWO_GROUPS),
    Program(optimizer="SGD", stateless=True, ops=[Step(), Look(), Resume(), Look(), Resume(rewind=True)]),
    Program(stateless=True, ops=[Step(skip=[0]), Look(), Resume()]),
)
def stateless(subject: Subject, case: Program) -> None:
    """An optimizer without state (plain SGD) loads its own checkpoint. The empty entry that reading `state` leaves for
    a parameter counts as no state."""
    run_and_compare(subject, case)


@clause(
    "named.load.precision",
    "strict",
    Program(optimizer="MasterWeights", params=[Param(dtype="bfloat16")], precision=True, ops=[Step(), Resume()]),
    Program(optimizer="NAdam", params=[Param(dtype="float16")], precision=True, ops=[Step(2), Resume()]),
    # A step count that bfloat16 cannot hold.
    Program(params=[Param(dtype="bfloat16")], precision=True, ops=[Step(257), Resume()]),
    Program(optimizer="Containers", precision=True, ops=[Step(2), Resume(again=True)]),
    Program(optimizer="SparseMomentum", precision=True, ops=[Step(2), Resume(), Step(4)]),
)
def precision(subject: Subject, case: Program) -> None:
    """State keeps its type, dtype and value, whatever the parameter's dtype, where saved and live state have the same
    dtype."""
    run_and_compare(subject, case)


@clause(
    "named.load.group-identity",
    "strict",
    *(
        Program(
            params=[Param("a"), Param("b"), Param(f"a{separator}b", group=1)],
            groups=[{"lr": 0.2}, {}],
            identity=True,
            ops=[Step(), Resume(shuffle=True)],
        )
        for separator in SEPARATORS
    ),
    Program(params=[Param(group=1)], groups=[{"lr": 0.2}, {}, {"lr": 0.3}], identity=True, ops=[Step(), Resume()]),
    Program(params=[Param("")], groups=[{"lr": 0.2}, {"lr": 0.3}], identity=True, ops=[Step(), Resume(reorder=True)]),
    Program(ops=[Step(), Resume(unsorted=True)], **TWO_GROUPS),
)
def group_identity(subject: Subject, case: Program) -> None:
    """A group is identified by its set of names, whatever characters they hold. Several empty groups match in order."""
    run_and_compare(subject, case)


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
    run_and_compare(subject, case)


@clause(
    "named.protocol",
    "strict",
    *(
        Program(params=SOME_UNGROUPED["params"], groups=[{}], ops=[Step(), ZeroGrad(how)])
        for how in ZERO_GRAD_ARGUMENTS
    ),
    Program(ops=[ReadDefaults()], **TWO_GROUPS),
    Program(ops=[Schedule(), StepHooks()]),
    Program(ops=[Schedule(), StepHooks(raising=True)]),
    *(
        Program(live_groups=True, ops=[Step(), CheckpointHooks(edit, raising=edit == "wrapped")], **TWO_GROUPS)
        for edit in HOOK_EDITS
    ),
    *(Program(ops=[Schedule(), Step(), Copy(how)], **TWO_GROUPS) for how in COPIES),
    Program(ops=[Step(), Schedule(momentum="one-cycle-momentum")], **TWO_GROUPS),
    Program(ops=[Step(), Resume(), ScaledSteps()]),
    Program(options={"fused": True}, ops=[ScaledSteps()]),  # a fused step unscales by itself
    Program(ops=[StepHooks(), InitState()]),
)
def protocol(subject: Subject, case: Program) -> None:
    """`zero_grad`, `defaults`, the six hook kinds, pickle, deepcopy, OneCycleLR and GradScaler work."""
    run_and_compare(subject, case)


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
    run_and_compare(subject, case)


@clause(
    "named.tied",
    "strict",
    Program(params=_TIED),
    Program(params=_TIED, groups=[{}], listed_twice=True),
    Program(params=_TIED, ops=[Step(), Resume()]),
    Program(params=_TIED, ops=[Step(), Resume(by_alias=True)]),
    Program(params=_TIED, ops=[Step(), Resume(reorder=True)]),
    Program(params=_TIED, ops=[Step(), LoadBothNames()]),
    *(Program(params=_TIED, copied=how, ops=[Step(), Resume(by_alias=True)]) for how in COPIES),
)
def tied(subject: Subject, case: Program) -> None:
    """A parameter under two names is stepped once, and its state loads under either name."""
    run_and_compare(subject, case)


@clause(
    "named.load.shape",
    "strict",
    *(Program(ops=[Step(), LoadReshaped(how, 1)]) for how in RESHAPES),
)
def shape(subject: Subject, case: Program) -> None:
    """Refuses state of another shape (`ValueError`)."""
    run_and_compare(subject, case)


@clause(
    "named.load.unmatched",
    "strict",
    *(Program(ops=[Step(), LoadUnmatched(kind, 1)], **TWO_GROUPS) for kind in UNMATCHED_KINDS if kind != "ungrouped"),
    Program(ops=[Step(), LoadUnmatched("ungrouped"), LoadUnmatched()], **SOME_UNGROUPED),
)
def unmatched(subject: Subject, case: Program) -> None:
    """Checkpoint names or groups that match nothing draw a warning or a refusal."""
    run_and_compare(subject, case)


@clause(
    "named.load.missing-state",
    "strict",
    Program(ops=[Step(), LoadAhead(1)]),
    Program(ops=[Step(), LoadAhead(0, overwritten=True)]),
)
def missing_state(subject: Subject, case: Program) -> None:
    """Checkpoint state for a parameter that has none here is loaded, or refused."""
    run_and_compare(subject, case)


def _refused_load(load: Op) -> Program:
    return Program(atomic_loads=True, ops=[Step(), load], **TWO_GROUPS)


def _damaged_at_the_end(flaw: str) -> Program:
    """By then, a load that validates as it goes has already written something."""
    key = 0 if flaw.endswith("option") else -1
    return _refused_load(LoadDamaged(flaw, target=-1, key=key))


@clause(
    "named.load.atomic",
    "strict",
    *map(_damaged_at_the_end, CHECKPOINT_FLAWS),
    _refused_load(LoadReshaped(target=-1)),
    _refused_load(LoadTooEarly()),
    _refused_load(LoadAhead(1, damaged=True)),
)
def atomic(subject: Subject, case: Program) -> None:
    """A refused load changes nothing."""
    run_and_compare(subject, case)
