"""What a drop-in for PyTorch's named optimizer must do."""

from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import TWO_GROUPS, Param, Program
from ..judge import play
from ..operations import (
    AddGroup,
    AddInvalid,
    BuildAnother,
    BuildInvalid,
    Exchange,
    Freeze,
    LoadDamaged,
    LoadPartial,
    LoadTooEarly,
    Look,
    ReadGroups,
    ReadState,
    Resume,
    Save,
    Schedule,
    SetOption,
    Step,
)
from ..operations.groups import FLAWS, FLAWS_OF_ADDITIONS
from ..operations.loading import OMISSIONS, PRIMINGS
from ..operations.refusals import MISMATCHES
from ..operations.training import CLOSURES
from ..side import FORMS, GIVEN, PASSINGS

SPARES: dict[str, Any] = {"params": [Param("b"), Param("c", group=None), Param("a", group=None)], "groups": [{}]}
_BARE_GROUPS: dict[str, Any] = {**TWO_GROUPS, "groups": [{}, {}]}  # they share the very objects of the defaults
_RESUMPTIONS: list[dict[str, Any]] = [
    {name: True}
    for name in ("rewind", "reorder", "defaults", "shuffle", "freeze", "clear", "again", "direct", "cpu", "no_grad")
]


@clause(
    "named.step",
    "core",
    Program(ops=[Step(), Step(skip=[0]), SetOption(options={"lr": 0.5}), Step(scale=0.0), ReadState()]),
    Program(
        optimizer="Momentum", params=[Param("b"), Param("a", frozen=True)], ops=[Schedule(), Step(), Look(), Freeze(1)]
    ),
    *(Program(optimizer=name, ops=[Step(closure=how)]) for how in CLOSURES for name in ("Adam", "PlainNumbers")),
    Program(optimizer="LBFGS", params=[Param(name) for name in "mbzak"], ops=[Step(closure="keyword"), ReadState()]),
    Program(optimizer="Bookkeeping", ops=[Step(), Step(skip=[0, 1]), Step()]),
)
def step(subject: Subject, case: Program) -> None:
    """Updates exactly as the wrapped optimizer does alone. Returns the closure's value. `state` is keyed by
    parameter."""
    play(subject, case)


@clause(
    "named.groups.forms",
    "core",
    *(Program(form=form, in_tuple=form == "tuple", ops=[ReadGroups()], **TWO_GROUPS) for form in FORMS),
    Program(params=[Param("a"), Param("b", group=None)], groups=[{"lr": 0.0}, {}], ops=[Step(), ReadGroups()]),
    Program(options={"foreach": True}, groups=[{"foreach": None}], ops=[ReadGroups()]),
)
def group_forms(subject: Subject, case: Program) -> None:
    """A group's `params` is a tensor or any iterable of them, maybe empty. Group options override defaults. Parameters
    in no group are left alone. A warning that groups were given is allowed."""
    play(subject, case)


@clause(
    "named.construct",
    "core",
    Program(ops=[Step(), BuildAnother()]),
    *(Program(given=given, options={"eps": 0.01}) for given in GIVEN if given),
    *(Program(passing=passing, options={"eps": 0.01}) for passing in PASSINGS if passing),
)
def construct(subject: Subject, case: Program) -> None:
    """Takes a mapping or an iterable of pairs, and an optimizer class or factory, which gets `args` and `kwargs`. Is a
    `torch.optim.Optimizer`."""
    play(subject, case)


@clause("named.groups.invalid", "core", *(Program(ops=[BuildInvalid(flaw, 1, 1)], **TWO_GROUPS) for flaw in FLAWS))
def invalid_groups(subject: Subject, case: Program) -> None:
    """Refuses a group that is no dict or has no `params` (`AssertionError`), a non-tensor (`TypeError`), a parameter
    with no name or in two groups (`ValueError`)."""
    play(subject, case)


@clause(
    "named.save.format",
    "core",
    Program(ops=[Step(), Step(skip=[1]), Save()], **TWO_GROUPS),
    Program(ops=[Step(skip=[0]), Save()]),
    Program(ops=[Step(), Exchange()], **TWO_GROUPS),
    # Sorted by parts, by numbers, by length, without case or as a locale would, these come in other orders.
    Program(
        params=[Param(name) for name in ("a.b", "é", "a10", "a-b", "z", "B", "a2", "a_b")], ops=[Step(), Exchange()]
    ),
)
def save_format(subject: Subject, case: Program) -> None:
    """`state_dict()` holds `state`, keyed by name, and `param_groups`, each with its options and its sorted names.
    Every name carries its own parameter's state. A checkpoint of PyTorch's loads here, and the reverse."""
    play(subject, case)


@clause(
    "named.load.resume",
    "core",
    Program(ops=[Step(2), Resume()]),
    *(Program(ops=[Step(), Step(skip=[1]), Resume(**how)], **TWO_GROUPS) for how in _RESUMPTIONS),
    Program(ops=[Step(), Freeze(), Resume(), Freeze()]),
    Program(groups=[{}, {"lr": 0.3}], ops=[Step(), Resume(shuffle=True)]),
    *(Program(options=o, ops=[Step(), Resume(defaults=True)]) for o in ({"weight_decay": 0.01}, {"tensor_lr": 0.2})),
    Program(optimizer="PlainNumbers", groups=[{"lr": 0.0, "note": None}], ops=[Step(6), Resume()]),
    Program(optimizer="PerAxis", ops=[Step(), Resume(cpu=True)]),
    Program(
        options={"tensor_lr": 0.2}, ops=[Step(), SetOption(1, options={"tensor_lr": 0.3}), Resume()], **_BARE_GROUPS
    ),
)
def resume(subject: Subject, case: Program) -> None:
    """Save, `torch.save`, `torch.load(weights_only=True)`, load into another initialised optimizer, train on: bit for
    bit the uninterrupted run. All state (tensors and plain numbers) and all options come back, whatever their value,
    whatever the order of parameters and groups, and whatever became of the parameters' flags and gradients after
    initialisation. State comes back to its device, wherever the checkpoint is. A checkpoint can be loaded more than
    once. Applies when the same parameters have state on both sides."""
    play(subject, case)


@clause(
    "named.groups.add",
    "core",
    Program(ops=[AddGroup()], **SPARES),
    *(
        Program(ops=[Step(), AddGroup(options={"lr": 0.3}), Step(), AddInvalid(flaw)], **SPARES)
        for flaw in FLAWS_OF_ADDITIONS
    ),
    *(Program(ops=[AddGroup(1, form=form), Step(), Resume(regrown=not form), AddGroup()], **SPARES) for form in FORMS),
    *(
        Program(ops=[Step(), SetOption(options={"lr": 0.5}), resume, AddGroup()], **SPARES)
        for resume in (Resume(alike=True), Resume(rewind=True))
    ),
    Program(ops=[Step(), Resume(), AddGroup(), Step(), Resume(rewind=True)], **SPARES),
)
def add_group(subject: Subject, case: Program) -> None:
    """`add_param_group` trains and saves the new parameters under their names. Refuses a non-dict (`AssertionError`)
    and a foreign or repeated parameter (`ValueError`)."""
    play(subject, case)


@clause(
    "named.load.in-place",
    "core",
    Program(ops=[Step(), Resume(in_place=True)]),
    Program(options={"tensor_lr": 0.2}, ops=[Step(), Resume(in_place=True)]),
    Program(ops=[Step(), Resume(in_place=True, rewind=True, again=True)]),
    *(Program(optimizer=name, ops=[Step(), Resume(in_place=True)], **TWO_GROUPS) for name in ("Factored", "PerAxis")),
)
def in_place(subject: Subject, case: Program) -> None:
    """State tensors are written in place, and share no memory with the checkpoint afterwards."""
    play(subject, case)


@clause("named.load.partial", "core", *(Program(ops=[Step(), LoadPartial(omit)], **TWO_GROUPS) for omit in OMISSIONS))
def partial(subject: Subject, case: Program) -> None:
    """Parameters and groups that the checkpoint lacks keep what they have."""
    play(subject, case)


@clause(
    "named.init-state",
    "core",
    *(Program(ops=[Step(2), Resume(primed=how)]) for how in PRIMINGS),
    *(
        Program(optimizer=name, ops=[Step(2), Resume(primed="plainly")], **TWO_GROUPS)
        for name in ("PlainNumbers", "Momentum")
    ),
    # A fused kernel takes the state to be laid out as the weight is.
    Program(options={"fused": True}, params=[Param(transposed=True)], ops=[Step(), Resume(primed="plainly")]),
)
def init_state(subject: Subject, case: Program) -> None:
    """For a stateful optimizer that takes dense gradients and needs no closure: after `init_state()` every trainable
    parameter has its state, and a checkpoint loads."""
    play(subject, case)


@clause(
    "named.load.uninitialised",
    "core",
    Program(ops=[Step(), LoadTooEarly()]),
    Program(optimizer="Momentum", ops=[Step(), LoadTooEarly(stepped=True)]),
    Program(ops=[Step(), LoadTooEarly(looked_at=True)]),
)
def uninitialised(subject: Subject, case: Program) -> None:
    """Refuses to load state into an optimizer that has none yet (`ValueError`)."""
    play(subject, case)


@clause(
    "named.load.mismatch",
    "core",
    *(Program(ops=[Step(), LoadDamaged(flaw, 1, 2)], **TWO_GROUPS) for flaw in MISMATCHES),
)
def mismatch(subject: Subject, case: Program) -> None:
    """Refuses missing, extra or renamed state keys and group options, a scheduler's own aside (`ValueError`), and a
    non-tensor for a tensor (`AssertionError`)."""
    play(subject, case)
