"""What a drop-in for PyTorch's named optimizer must do."""

from itertools import product
from typing import Any

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject

from ..cases import TWO_GROUPS, Param, Program
from ..judge import run_and_compare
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
from ..operations.groups import FLAWS, FLAWS_REFUSED_BY_ADD
from ..operations.loading import OMISSIONS
from ..operations.refusals import CHECKPOINT_FLAWS
from ..operations.resuming import INIT_STATE_SITUATIONS
from ..operations.training import CLOSURES
from ..source import CONSTRUCTOR_STYLES, GROUP_FORMS, NAMED_PARAMETERS_FORMS

SOME_UNGROUPED: dict[str, Any] = {
    "params": [Param("b"), Param("c", group=None), Param("a", group=None)],
    "groups": [{}],
}
_BARE_GROUPS: dict[str, Any] = {**TWO_GROUPS, "groups": [{}, {}]}  # both groups hold the same default `lr` tensor
_RESUMES = [
    Resume(rewind=True),
    Resume(reorder=True),
    Resume(defaults=True),
    Resume(shuffle=True),
    Resume(freeze=True),
    Resume(clear=True),
    Resume(again=True),
    Resume(direct=True),
    Resume(cpu=True),
    Resume(no_grad=True),
]


@clause(
    "named.step",
    "core",
    Program(ops=[Step(), Step(skip=[0]), SetOption(options={"lr": 0.5}), Step(scale=0.0), ReadState()]),
    Program(
        optimizer="Momentum", params=[Param("b"), Param("a", frozen=True)], ops=[Schedule(), Step(), Look(), Freeze(1)]
    ),
    *(Program(optimizer=name, ops=[Step(closure=how)]) for how, name in product(CLOSURES, ("Adam", "PlainNumbers"))),
    Program(optimizer="LBFGS", params=[Param(name) for name in "mbzak"], ops=[Step(closure="keyword"), ReadState()]),
    Program(optimizer="Bookkeeping", ops=[Step(), Step(skip=[0, 1]), Step()]),
)
def step(subject: Subject, case: Program) -> None:
    """Updates exactly as the wrapped optimizer does alone. Returns the closure's value. `state` is keyed by
    parameter."""
    run_and_compare(subject, case)


@clause(
    "named.groups.forms",
    "core",
    *(Program(form=form, in_tuple=form == "tuple", ops=[ReadGroups()], **TWO_GROUPS) for form in GROUP_FORMS),
    Program(params=[Param("a"), Param("b", group=None)], groups=[{"lr": 0.0}, {}], ops=[Step(), ReadGroups()]),
    Program(options={"foreach": True}, groups=[{"foreach": None}], ops=[ReadGroups()]),
)
def group_forms(subject: Subject, case: Program) -> None:
    """A group's `params` is a tensor or any iterable of them, maybe empty. Group options override defaults. Parameters
    in no group are left alone. A warning that groups were given is allowed."""
    run_and_compare(subject, case)


@clause(
    "named.construct",
    "core",
    Program(ops=[Step(), BuildAnother()]),
    *(Program(given=given, options={"eps": 0.01}) for given in NAMED_PARAMETERS_FORMS if given),
    *(Program(passing=passing, options={"eps": 0.01}) for passing in CONSTRUCTOR_STYLES if passing),
)
def construct(subject: Subject, case: Program) -> None:
    """Takes a mapping or an iterable of pairs, and an optimizer class or factory, which gets `args` and `kwargs`. Is a
    `torch.optim.Optimizer`."""
    run_and_compare(subject, case)


@clause("named.groups.invalid", "core", *(Program(ops=[BuildInvalid(flaw, 1, 1)], **TWO_GROUPS) for flaw in FLAWS))
def invalid_groups(subject: Subject, case: Program) -> None:
    """Refuses a group that is no dict or has no `params` (`AssertionError`), a non-tensor (`TypeError`), a parameter
    with no name or in two groups (`ValueError`)."""
    run_and_compare(subject, case)


@clause(
    "named.save.format",
    "core",
    Program(ops=[Step(), Step(skip=[1]), Save()], **TWO_GROUPS),
    Program(ops=[Step(skip=[0]), Save()]),
    Program(ops=[Step(), Exchange()], **TWO_GROUPS),
    # These names come in another order if they are sorted by parts, numerically, by length, by locale or without case.
    Program(
        params=[Param(name) for name in ("a.b", "é", "a10", "a-b", "z", "B", "a2", "a_b")], ops=[Step(), Exchange()]
    ),
)
def save_format(subject: Subject, case: Program) -> None:
    """`state_dict()` holds `state`, keyed by name, and `param_groups`, each with its options and its sorted names.
    Every name carries its own parameter's state. A checkpoint of PyTorch's loads here, and the reverse."""
    run_and_compare(subject, case)


@clause(
    "named.load.resume",
    "core",
    Program(ops=[Step(2), Resume()]),
    *(Program(ops=[Step(), Step(skip=[1]), resume], **TWO_GROUPS) for resume in _RESUMES),
    Program(ops=[Step(), Freeze(), Resume(), Freeze()]),
    Program(groups=[{}, {"lr": 0.3}], ops=[Step(), Resume(shuffle=True)]),
    Program(options={"weight_decay": 0.01}, ops=[Step(), Resume(defaults=True)]),
    Program(options={"tensor_lr": 0.2}, ops=[Step(), Resume(defaults=True)]),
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
    run_and_compare(subject, case)


@clause(
    "named.groups.add",
    "core",
    Program(ops=[AddGroup()], **SOME_UNGROUPED),
    *(
        Program(ops=[Step(), AddGroup(options={"lr": 0.3}), Step(), AddInvalid(flaw)], **SOME_UNGROUPED)
        for flaw in FLAWS_REFUSED_BY_ADD
    ),
    *(
        Program(ops=[AddGroup(1, form=form), Step(), Resume(regrown=not form), AddGroup()], **SOME_UNGROUPED)
        for form in GROUP_FORMS
    ),
    Program(ops=[Step(), SetOption(options={"lr": 0.5}), Resume(alike=True), AddGroup()], **SOME_UNGROUPED),
    Program(ops=[Step(), SetOption(options={"lr": 0.5}), Resume(rewind=True), AddGroup()], **SOME_UNGROUPED),
    Program(ops=[Step(), Resume(), AddGroup(), Step(), Resume(rewind=True)], **SOME_UNGROUPED),
)
def add_group(subject: Subject, case: Program) -> None:
    """`add_param_group` trains and saves the new parameters under their names. Refuses a non-dict (`AssertionError`)
    and a foreign or repeated parameter (`ValueError`)."""
    run_and_compare(subject, case)


@clause(
    "named.load.in-place",
    "core",
    Program(ops=[Step(), Resume(in_place=True)]),
    Program(options={"tensor_lr": 0.2}, ops=[Step(), Resume(in_place=True)]),
    Program(ops=[Step(), Resume(in_place=True, rewind=True, again=True)]),
    Program(optimizer="Factored", ops=[Step(), Resume(in_place=True)], **TWO_GROUPS),
    Program(optimizer="PerAxis", ops=[Step(), Resume(in_place=True)], **TWO_GROUPS),
)
def in_place(subject: Subject, case: Program) -> None:
    """State tensors are written in place, and share no memory with the checkpoint afterwards."""
    run_and_compare(subject, case)


@clause("named.load.partial", "core", *(Program(ops=[Step(), LoadPartial(omit)], **TWO_GROUPS) for omit in OMISSIONS))
def partial(subject: Subject, case: Program) -> None:
    """Parameters and groups that the checkpoint lacks keep what they have."""
    run_and_compare(subject, case)


@clause(
    "named.init-state",
    "core",
    *(Program(ops=[Step(2), Resume(primed=how)]) for how in INIT_STATE_SITUATIONS),
    Program(optimizer="PlainNumbers", ops=[Step(2), Resume(primed="plainly")], **TWO_GROUPS),
    Program(optimizer="Momentum", ops=[Step(2), Resume(primed="plainly")], **TWO_GROUPS),
    # A fused kernel assumes that the state has the weight's strides.
    Program(options={"fused": True}, params=[Param(transposed=True)], ops=[Step(), Resume(primed="plainly")]),
)
def init_state(subject: Subject, case: Program) -> None:
    """For a stateful optimizer that takes dense gradients and needs no closure: after `init_state()` every trainable
    parameter has its state, and a checkpoint loads."""
    run_and_compare(subject, case)


@clause(
    "named.load.uninitialised",
    "core",
    Program(ops=[Step(), LoadTooEarly()]),
    Program(optimizer="Momentum", ops=[Step(), LoadTooEarly(stepped=True)]),
    Program(ops=[Step(), LoadTooEarly(looked_at=True)]),
)
def uninitialised(subject: Subject, case: Program) -> None:
    """Refuses to load state into an optimizer that has none yet (`ValueError`)."""
    run_and_compare(subject, case)


@clause(
    "named.load.mismatch",
    "core",
    *(Program(ops=[Step(), LoadDamaged(flaw, 1, 2)], **TWO_GROUPS) for flaw in CHECKPOINT_FLAWS),
)
def mismatch(subject: Subject, case: Program) -> None:
    """Refuses missing, extra or renamed state keys and group options, a scheduler's own aside (`ValueError`), and a
    non-tensor for a tensor (`AssertionError`)."""
    run_and_compare(subject, case)
