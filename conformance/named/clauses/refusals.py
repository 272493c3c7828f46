"""Loading a checkpoint that does not fit."""

import logging
import logging.handlers
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...clause import clause
from ...compare import expect, tally
from ...errors import Inapplicable
from ...subject import Subject
from ..cases import LOOK, STEP, TWO_GROUPS, Op, Param, Program
from ..features import LOADS_IN_PLACE
from ..judge import Twins
from ..layout import goes_unread
from ..side import Checkpoint

MISMATCHES = (
    *(f"{change}-{what}" for change in ("missing", "extra", "renamed") for what in ("key", "option")),
    *("number", "list", "none"),
)
RESHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "row": lambda tensor: tensor[0] if tensor.dim() and len(tensor) else tensor,
    "scalar": lambda tensor: tensor.new_ones(()),
    "ones": lambda tensor: tensor.new_ones([1] * tensor.dim()),
    "leading-one": lambda tensor: tensor[None],
    "flat": lambda tensor: tensor.flatten(),
    "transposed": lambda tensor: tensor.permute(list(range(tensor.dim()))[::-1]),
    "longer": lambda tensor: tensor.new_ones((*tensor.shape[:-1], sum(tensor.shape[-1:]) + 1)),
    "shorter": lambda tensor: tensor[:-1] if tensor.dim() else tensor,
}
STRANGERS = (
    "prefixed",
    "one-renamed",
    "extra-name",
    "extra-group",
    "extra-empty-group",
    "merged",
    "split",
    "ungrouped",
)
# The other variants may be accepted.
_DEMANDS_REFUSAL = {
    **dict.fromkeys(MISMATCHES, "named.load.mismatch"),
    **dict.fromkeys(RESHAPES, "named.load.shape"),
    "uninitialised": "named.load.uninitialised",
}


def _pick(items: Any, index: int) -> Any:
    if not (choices := list(items)):
        raise Inapplicable("there is nothing to damage")
    return choices[index % len(choices)]


def _damage(checkpoint: Checkpoint, case: Program) -> tuple[str, type[Exception]]:
    """Damage one place as `case.variant` says. Returns a description, and the type of the refusal."""
    name = _pick((name for name, state in checkpoint["state"].items() if state), case.target)
    state, variant = checkpoint["state"][name], case.variant
    if variant.endswith(("-key", "-option")):
        holder = state if variant.endswith("-key") else _pick(checkpoint["param_groups"], case.target)
        key = _pick((key for key in holder if key != "params"), case.key)
        if not variant.startswith("missing"):
            holder["stranger"] = expect.snapshot(holder[key])
        if not variant.startswith("extra"):
            del holder[key]
        where = f"the state of {name!r}" if holder is state else f"the group {holder['params']}"
        return f"a checkpoint with a {variant} ({key!r}) in {where}", ValueError
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if variant in RESHAPES:
        key = _pick((key for key, value in tensors.items() if RESHAPES[variant](value).shape != value.shape), case.key)
        state[key] = RESHAPES[variant](tensors[key]).clone()
        return f"{key!r} of {name!r} with shape {list(state[key].shape)} for {list(tensors[key].shape)}", ValueError
    key = _pick(tensors, case.key)
    state[key] = {"number": 1.0, "list": tensors[key].tolist(), "none": None}[variant]
    return f"a {type(state[key]).__name__} for the tensor {key!r} of {name!r}", AssertionError


def _outdated(subject: Subject, case: Program, watch: tuple[str, ...] = ("state_dict",)) -> tuple[Twins, Checkpoint]:
    """Twins, and an earlier checkpoint of theirs that differs from the present in all state and every group."""
    twins = Twins(subject, case, watch).play()
    twins.require_state()
    checkpoint = twins.save_to_edit()
    twins.play([*(Op("set", [index], {"lr": 0.033}) for index in range(len(twins.layout))), STEP])
    return twins, checkpoint


def _refuses_damage(subject: Subject, case: Program) -> None:
    twins, checkpoint = _outdated(subject, case, watch=())
    what, named = _damage(checkpoint, case)
    expect.refusal(what, lambda: twins.theirs.optimizer.load_state_dict(checkpoint), named)


@clause(
    "named.load.uninitialised",
    "core",
    Program(ops=[STEP]),
    Program(optimizer="Momentum", ops=[STEP], key=1),
    Program(variant="looked-at", ops=[STEP]),
)
def uninitialised(subject: Subject, case: Program) -> None:
    """Refuses to load state into an optimizer that has none yet (`ValueError`)."""
    twins = Twins(subject, case, watch=()).play()
    twins.require_state()
    if twins.plain.wrapped.eager:
        raise Inapplicable("the optimizer has state from the start")
    checkpoint = twins.save()
    twins.rebuild()
    if case.key % 2:
        twins.stray(names=[])  # a step without gradients creates no state
    if case.variant == "looked-at":
        twins.look(LOOK)
    expect.refusal("a load before any state exists", lambda: twins.theirs.optimizer.load_state_dict(checkpoint))


@clause("named.load.mismatch", "core", *(Program(variant=v, target=1, ops=[STEP], **TWO_GROUPS) for v in MISMATCHES))
def mismatch(subject: Subject, case: Program) -> None:
    """Refuses missing, extra or renamed state keys and group options, a scheduler's own aside (`ValueError`), and a
    non-tensor for a tensor (`AssertionError`)."""
    _refuses_damage(subject, case)


@clause("named.load.shape", "strict", *(Program(variant=variant, key=1, ops=[STEP]) for variant in RESHAPES))
def shape(subject: Subject, case: Program) -> None:
    """Refuses state of another shape (`ValueError`)."""
    _refuses_damage(subject, case)


@clause(
    "named.load.atomic",
    "strict",
    *(Program(variant=v, target=-1, key=-1, ops=[STEP], **TWO_GROUPS) for v in (*MISMATCHES, "longer", *STRANGERS[:2])),
    Program(variant="missing-state", target=1, ops=[STEP]),
    Program(variant="uninitialised", ops=[STEP]),
)
def atomic(subject: Subject, case: Program) -> None:
    """A refused load changes nothing."""
    if case.variant in ("missing-state", "uninitialised"):
        twins, checkpoint, _ = _ahead(subject, case)
    else:
        twins, checkpoint = _outdated(subject, case, watch=("state_dict", "param_groups"))
        (_estrange if case.variant in STRANGERS else _damage)(checkpoint, case)
    try:
        twins.theirs.optimizer.load_state_dict(checkpoint)
    except Exception:
        twins.compare(f"after a refused load ({case.variant})")
        twins.play([Op("set", options={"lr": 0.2})]).train_on()
    else:
        tally.nothing_compared(left_to=_DEMANDS_REFUSAL.get(case.variant, ""))


def _estrange(checkpoint: Checkpoint, case: Program) -> None:
    """Make something in the checkpoint match nothing."""
    state, groups = checkpoint["state"], checkpoint["param_groups"]
    name, group = _pick(state, case.target), _pick((group for group in groups if group["params"]), case.target)
    if case.variant == "prefixed":
        checkpoint["state"] = {f"module.{name}": value for name, value in state.items()}
        for other in groups:
            other["params"] = [f"module.{name}" for name in other["params"]]
    elif case.variant in ("one-renamed", "extra-name"):
        stranger = state.pop(name) if case.variant == "one-renamed" else expect.snapshot(state[name])
        checkpoint["state"] = {"stranger": stranger, **state}
    elif case.variant == "ungrouped":
        state[_pick((param.name for param in case.params if param.group is None and case.groups), 0)] = state[name]
    elif case.variant == "extra-group":
        groups.insert(0, {**group, "params": ["stranger"]})
    elif case.variant == "extra-empty-group":
        groups.append({**group, "params": []})
    elif case.variant == "merged":
        other = _pick((other for other in groups if other["params"] and other is not group), 0)
        group["params"] = sorted(group["params"] + other["params"])
        groups[:] = [kept for kept in groups if kept is not other]
    else:
        rest = [_pick(group["params"][1:], case.key)]
        group["params"] = [name for name in group["params"] if name not in rest]
        groups.append({**group, "params": rest})


def _complaints(call: Callable[[], object]) -> set[str]:
    """The warnings that `call` gives, through `warnings` or `logging`."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    loggers = [
        logging.root,
        *(one for one in logging.root.manager.loggerDict.values() if not getattr(one, "propagate", True)),
    ]
    for logger in loggers:
        logger.addHandler(handler)  # type: ignore[union-attr]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
    finally:
        for logger in loggers:
            logger.removeHandler(handler)  # type: ignore[union-attr]
    return {str(warning.message) for warning in caught} | {record.getMessage() for record in handler.buffer}


@clause(
    "named.load.unmatched",
    "strict",
    *(Program(variant=variant, target=1, ops=[STEP], **TWO_GROUPS) for variant in STRANGERS[:-1]),
    Program(variant="ungrouped", params=[Param("a"), Param("b", group=None)], groups=[{}], ops=[STEP]),
)
def unmatched(subject: Subject, case: Program) -> None:
    """Checkpoint names or groups that match nothing draw a warning or a refusal."""
    control, sound = _outdated(subject, case, watch=())
    # A warning that every load gives says nothing.
    usual = _complaints(lambda: control.theirs.optimizer.load_state_dict(sound))
    twins, checkpoint = _outdated(subject, case)
    load = twins.theirs.optimizer.load_state_dict
    _estrange(checkpoint, case)
    what, given = f"a checkpoint that does not match ({case.variant})", set()
    if expect.refused(what, lambda: given.update(_complaints(lambda: load(checkpoint)))):
        return
    expect.that(given - usual, f"{what} was accepted without a warning")
    if case.variant.startswith("extra"):
        twins.expect_loaded(Twins(subject, case, watch=()).play().expected_checkpoint())
        twins.compare(f"after loading what does match in {what}")
    later = twins.save()
    later["state"]["another stranger"] = expect.snapshot(_pick(later["state"].values(), 0))
    given.clear()
    what = "a second checkpoint with a name that does not match"
    if not expect.refused(what, lambda: given.update(_complaints(lambda: load(later)))):
        expect.that(given - usual, f"{what} was accepted without a warning")


def _ahead(subject: Subject, case: Program) -> tuple[Twins, Checkpoint, Checkpoint]:
    """Twins that lack some state, and a checkpoint that has it: as the implementation saved it, and as it should be."""
    donor = Twins(subject, case, watch=()).play([*case.ops, STEP, Op("set", options={"lr": 0.033})])
    behind = Op(on=list(range(len(case.params))) if case.variant == "uninitialised" else [case.target])
    twins = Twins(subject, case).play([behind, LOOK] if case.variant == "looked-at" else [behind])
    if twins.plain.state().keys() == donor.plain.state().keys():
        raise Inapplicable("no state is missing")
    return twins, donor.save(), donor.expected_checkpoint()


@clause("named.load.missing-state", "strict", *(Program(target=target, ops=[STEP]) for target in (1, 0)))
def missing_state(subject: Subject, case: Program) -> None:
    """Checkpoint state for a parameter that has none here is loaded, or refused."""
    twins, checkpoint, expected = _ahead(subject, case)
    what = f"a checkpoint with state for {twins.names([case.target])[0]!r}, which has none here,"
    given = expect.snapshot(checkpoint)
    if not expect.refused(what, lambda: twins.theirs.optimizer.load_state_dict(checkpoint)):
        twins.expect_loaded(expected)
        twins.compare("after loading state that was missing")
        twins.train_on()
        if LOADS_IN_PLACE.present(subject):
            pair = (checkpoint, given) if goes_unread(subject, given) else (checkpoint["state"], expected["state"])
            expect.same("the checkpoint after more training", *pair)
