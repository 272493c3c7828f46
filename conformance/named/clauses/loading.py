"""Saving a checkpoint, and loading a sound one."""

from typing import Any

import torch
from torch import Tensor

from ... import _torch_private
from ...clause import clause
from ...compare import expect, tally
from ...errors import Inapplicable
from ...subject import Subject, trusted
from ..cases import LOOK, RESUME, STEP, TWO_GROUPS, Op, Param, Program
from ..features import LOADS_FROZEN, LOADS_IN_PLACE, MOVES_EMPTY_GROUP
from ..judge import Twins

RESUMPTIONS = ("rewind", "reorder", "shuffle", "freeze", "clear", "twice", "cpu", "defaults")
OMISSIONS = ("one-state", "all-state", "one-group", "group-and-state", "all-groups")
_BARE_GROUPS: dict[str, Any] = {**TWO_GROUPS, "groups": [{}, {}]}  # they share the very objects of the defaults


@clause("named.save.format", "core", Program(ops=[STEP, Op(on=[1])], **TWO_GROUPS), Program(ops=[Op(on=[0])]))
def save_format(subject: Subject, case: Program) -> None:
    """`state_dict()` holds `state`, keyed by name, and `param_groups`, each with its options and its sorted names.
    Every name carries its own parameter's state. A checkpoint of PyTorch's loads here, and the reverse."""
    ours = Twins(subject, case).play()
    ours.require_state()
    for group in ours.save_to_edit()["param_groups"]:
        expect.same("a saved group's names", group["params"], sorted(set(group["params"])))
    with trusted():
        pytorch = Twins(subject, case, build=_torch_private.NamedOptimizer).play()
    from_us, from_pytorch = ours.save(), pytorch.save()
    for receiver, checkpoint, whose in ((ours, from_pytorch, "PyTorch's"), (pytorch, from_us, "this, into PyTorch's")):
        receiver.rebuild()
        receiver.stray()
        receiver.theirs.optimizer.load_state_dict(checkpoint)
        receiver.compare(f"after loading a checkpoint of {whose}")


@clause(
    "named.load.resume",
    "core",
    Program(ops=[STEP, STEP, RESUME]),
    LOADS_FROZEN.probe,
    MOVES_EMPTY_GROUP.probe,
    *(Program(ops=[STEP, Op(on=[1]), Op("resume", how=[how])], **TWO_GROUPS) for how in RESUMPTIONS),
    *(
        Program(options=o, ops=[STEP, Op("resume", how=["defaults"])])
        for o in ({"weight_decay": 0.01}, {"tensor_lr": 0.2})
    ),
    Program(optimizer="PlainNumbers", groups=[{"lr": 0.0, "note": None}], ops=[Op(times=6), RESUME]),
    Program(optimizer="PerAxis", ops=[STEP, Op("resume", how=["cpu"])]),
    Program(options={"tensor_lr": 0.2}, ops=[STEP, Op("set", [1], {"tensor_lr": 0.3}), RESUME], **_BARE_GROUPS),
)
def resume(subject: Subject, case: Program) -> None:
    """Save, `torch.save`, `torch.load(weights_only=True)`, load into another initialised optimizer, train on: bit for
    bit the uninterrupted run. All state (tensors and plain numbers) and all options come back, whatever their value,
    whatever the order of parameters and groups, and whatever became of the parameters' flags and gradients after
    initialisation. State comes back to its device, wherever the checkpoint is. Applies when the same parameters have
    state on both sides."""
    Twins(subject, case).play_to_resume()


def _tensors(states: dict[str, Any]) -> dict[str, Tensor]:
    """Without those inside a list or a dict, which may be replaced along with it."""
    entries = ((f"state[{name!r}][{key!r}]", value) for name, state in states.items() for key, value in state.items())
    return {path: value for path, value in entries if isinstance(value, Tensor)}


def _scribble(value: Any) -> None:
    """Overwrite all that is mutable in a checkpoint."""
    if isinstance(value, Tensor):
        value.fill_(1)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _scribble(item)
        if not isinstance(value, tuple):
            value.clear()


@clause(
    "named.load.in-place",
    "core",
    LOADS_IN_PLACE.probe,
    Program(options={"tensor_lr": 0.2}, ops=[STEP]),
    *(Program(optimizer=optimizer, ops=[STEP], **TWO_GROUPS) for optimizer in ("Factored", "PerAxis")),
)
def in_place(subject: Subject, case: Program) -> None:
    """State tensors are written in place, and share no memory with the checkpoint afterwards."""
    twins = Twins(subject, case).play()
    twins.require_state()
    checkpoint = twins.save()
    twins.rebuild()
    twins.stray()
    before = _tensors(twins.theirs.state())
    twins.theirs.optimizer.load_state_dict(checkpoint)
    expected = _tensors(twins.plain.state())
    for path, tensor in _tensors(twins.theirs.state()).items():
        expect.that(tensor.data_ptr() == before[path].data_ptr(), f"{path} was replaced, not written in place")
        expect.same(f"the tensor that was {path} before the load", before[path], expected[path])
    _scribble(checkpoint)
    twins.compare("after overwriting the checkpoint that was loaded")
    twins.train_on()


@clause("named.load.partial", "core", *(Program(variant=variant, ops=[STEP], **TWO_GROUPS) for variant in OMISSIONS))
def partial(subject: Subject, case: Program) -> None:
    """Parameters and groups that the checkpoint lacks keep what they have."""
    twins = Twins(subject, case).play()
    twins.require_state()
    saved, expected = twins.save_to_edit(), twins.expected_checkpoint()
    twins.play([*(Op("set", [index], {"lr": 0.03 * (index + 1)}) for index in range(len(twins.layout))), STEP])
    group = expected["param_groups"][case.target % len(twins.layout)]["params"]
    one = [list(expected["state"])[case.target % len(expected["state"])]]
    states = {"one-state": one, "all-state": list(expected["state"]), "group-and-state": group}.get(case.variant, [])
    for checkpoint in (saved, expected):
        checkpoint["state"] = {name: state for name, state in checkpoint["state"].items() if name not in states}
        if "group" in case.variant:
            kept = [other for other in checkpoint["param_groups"] if sorted(other["params"]) != group]
            checkpoint["param_groups"] = [] if case.variant == "all-groups" else kept
    twins.theirs.optimizer.load_state_dict(saved)
    twins.expect_loaded(expected)
    twins.compare(f"after loading a checkpoint without {case.variant}")
    twins.train_on()


@clause(
    "named.load.live-groups",
    "strict",
    Program(optimizer="Momentum", ops=[STEP, RESUME, Op("set", options={"lr": 0.0})]),
    Program(ops=[Op("schedule", how=["step"]), STEP, RESUME, STEP], **TWO_GROUPS),
)
def live_groups(subject: Subject, case: Program) -> None:
    """After a load, `param_groups` shows the loaded options and still steers the step."""
    Twins(subject, case, watch=("param_groups", "state_dict")).play_to_resume()


@clause(
    "named.load.scheduler-order",
    "strict",
    *(
        Program(variant=order, ops=[Op("schedule", how=[kind]), STEP, STEP], **TWO_GROUPS)
        for order in ("load-first", "scheduler-first")
        for kind in ("step", "one-cycle")
    ),
)
def scheduler_order(subject: Subject, case: Program) -> None:
    """A checkpoint taken under a scheduler loads before or after the new scheduler is built."""
    twins = Twins(subject, case)
    if any("momentum" in how for op in case.ops for how in op.how) and not hasattr(twins.theirs.optimizer, "defaults"):
        return tally.nothing_compared(left_to="named.protocol")  # these schedulers need `defaults`
    twins.play().require_state()
    if not twins.scheduled:
        raise Inapplicable("there is no scheduler")
    if case.variant == "scheduler-first":
        twins.play([RESUME])
    else:
        checkpoint, schedule = twins.save(), twins.plain.scheduler.state_dict()
        twins.rebuild()
        twins.stray()
        twins.theirs.optimizer.load_state_dict(checkpoint)
        twins.compare("after a load without a scheduler")
        # Building a scheduler touches the options, so the judge gets a new one too.
        twins.both(lambda side: side.schedule(twins.scheduled))
        twins.both(lambda side: side.scheduler.load_state_dict(expect.snapshot(schedule)))
    twins.train_on()


@clause(
    "named.load.precision",
    "strict",
    Program(optimizer="MasterWeights", params=[Param(dtype="bfloat16")], ops=[STEP, RESUME]),
    Program(optimizer="NAdam", params=[Param(dtype="float16")], ops=[STEP, STEP, RESUME]),
    Program(params=[Param(dtype="bfloat16")], ops=[Op(times=257), RESUME]),  # a count that bfloat16 cannot hold
    Program(optimizer="Containers", ops=[STEP, STEP, Op("resume", how=["twice"])]),
    Program(optimizer="SparseMomentum", ops=[STEP, STEP, RESUME]),
)
def precision(subject: Subject, case: Program) -> None:
    """State keeps its type, dtype and value, whatever the parameter's dtype, where saved and live state have the same
    dtype."""
    Twins(subject, case).play_to_resume()


@clause(
    "named.load.group-identity",
    "strict",
    Program(params=[Param("a"), Param("b"), Param("a/b", group=1)], groups=[{"lr": 0.2}, {}], ops=[STEP, RESUME]),
    Program(params=[Param(group=1)], groups=[{"lr": 0.2}, {}, {"lr": 0.3}], ops=[STEP, RESUME]),
    Program(params=[Param("")], groups=[{"lr": 0.2}, {"lr": 0.3}], ops=[STEP, Op("resume", how=["reorder"])]),
)
def group_identity(subject: Subject, case: Program) -> None:
    """A group is identified by its set of names, whatever characters they hold. Several empty groups match in order."""
    twins = Twins(subject, case).play()
    twins.require_state()
    checkpoint = twins.save_to_edit()
    for group in checkpoint["param_groups"]:
        group["params"] = group["params"][::-1]
    twins.rebuild()
    twins.stray()
    twins.theirs.optimizer.load_state_dict(checkpoint)
    twins.compare("after loading groups whose names are in another order")


@clause(
    "named.load.stateless",
    "strict",
    *(Program(optimizer="SGD", ops=[STEP, Op("resume", how=how)], **TWO_GROUPS) for how in ([], ["reorder"])),
    Program(optimizer="SGD", ops=[STEP, LOOK, RESUME, LOOK, Op("resume", how=["rewind"])]),
)
def stateless(subject: Subject, case: Program) -> None:
    """An optimizer without state (plain SGD) loads its own checkpoint."""
    twins = Twins(subject, case)
    twins.loads_stateless = True
    twins.play_to_resume()


@clause(
    "named.init-state",
    "core",
    Program(),
    Program(optimizer="PlainNumbers"),
    Program(optimizer="Momentum", **TWO_GROUPS),
)
def init_state(subject: Subject, case: Program) -> None:
    """For a stateful optimizer that takes dense gradients and needs no closure: after `init_state()` every trainable
    parameter has its state, and a checkpoint loads."""
    twins = Twins(subject, case).play([STEP, STEP])
    twins.require_state()
    checkpoint = twins.save()
    twins.rebuild()
    if case.variant == "some-have-state":
        twins.stray(list(twins.plain.state())[:1])
    if case.variant == "rate-of-zero":  # where a warm-up starts
        for group in twins.theirs.optimizer.param_groups:
            group["lr"] = 0.0
    if case.variant == "looked-at":
        twins.look(LOOK)
    with torch.set_grad_enabled(case.variant != "no-grad"):
        twins.theirs.optimizer.init_state()
    found = twins.saved_state()
    for name, state in twins.plain.state().items():
        expect.same(f"the state keys of {name!r} after init_state()", sorted(found.get(name, ())), sorted(state))
    twins.theirs.optimizer.load_state_dict(checkpoint)
    twins.theirs.copy_weights(twins.plain)
    # Whether a frozen parameter gets state too is left open.
    loaded = twins.saved_state()
    expect.same("the loaded state", {name: loaded[name] for name in twins.plain.state()}, twins.plain.state())
    twins.watch = ()
    twins.train_on()


@clause(
    "named.init-state.pure",
    "strict",
    Program(variant="trains-the-same", options={"weight_decay": 0.1}),
    Program(variant="trains-the-same", optimizer="Momentum", options={"weight_decay": 0.1}),
    Program(variant="trains-the-same", ops=[Op(on=[0])]),
    Program(variant="trains-the-same", optimizer="SGD", options={"weight_decay": 0.1}),
    Program(optimizer="NAdam", ops=[Op(on=[1])]),
)
def init_state_is_pure(subject: Subject, case: Program) -> None:
    """`init_state()` changes no weight, no existing gradient and no existing state. It may leave zeros where a gradient
    was `None`. For the eight registry algorithms (SGD undampened, `eps` > 0 in the parameter's dtype, options unchanged
    until the first step) training, from `zero_grad()` on, then goes as without the call."""
    twins = Twins(subject, case, watch=()).play()
    theirs = twins.theirs
    theirs.set_gradients(twins.names([case.target]), "pending")
    gradients = expect.snapshot({name: param.grad for name, param in theirs.params.items()})
    for _ in range(1 + case.key % 2):
        theirs.optimizer.init_state()
    twins.compare("after init_state()")
    for name, param in theirs.params.items():
        zeros = torch.zeros_like(param) if param.grad is not None else None
        expect.same(f"the gradient of {name!r}", param.grad, zeros if gradients[name] is None else gradients[name])
    found = twins.saved_state()
    for name, state in twins.plain.state().items():
        expect.same(f"the existing state of {name!r}", found.get(name), state)
    if case.variant == "trains-the-same":
        twins.play([Op(on=[case.target]), STEP, STEP, STEP])
