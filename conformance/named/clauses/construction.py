"""Building a named optimizer, stepping it, and its groups."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...clause import clause
from ...compare import expect, tally
from ...errors import Inapplicable
from ...subject import Subject
from ..cases import RESUME, STEP, TWO_GROUPS, Op, Param, Program
from ..features import ADDS_GROUPS
from ..judge import Twins
from ..side import Side
from ..variations import reshaped

CONSTRUCTIONS = (
    "mapping",
    "read-only-mapping",
    "pairs",
    "generator",
    "factory",
    "partial",
    "args",
    "keywords",
    "module",
)
FORMS = ("list", "tuple", "generator", "view", "tensor")
INVALID_GROUPS = ("no-dict", "tensor-for-dict", "no-params", "non-tensor", "name", "foreign", "copy", "two-groups")
TIES = ("name", "alias", "listed-twice")
INVALID_ADDITIONS = ("no-dict", "foreign", "copy", "repeated")

_SPARE: dict[str, Any] = {"params": [Param("b"), Param("c", group=None), Param("a", group=None)], "groups": [{}]}


@clause("named.construct", "core", *(Program(variant=variant, options={"eps": 0.01}) for variant in CONSTRUCTIONS))
def construct(subject: Subject, case: Program) -> None:
    """Takes a mapping or an iterable of pairs, and an optimizer class or factory, which gets `args` and `kwargs`. Is a
    `torch.optim.Optimizer`."""
    named = subject.impl.NamedOptimizer

    def build(params: dict[str, Any], cls: Any, groups: Any, lr: float, **options: Any) -> Any:
        def factory(params: Any, rate: float, marker: str, *, extra: str) -> Any:
            expect.same("the factory's further arguments", (marker, extra), ("positional", "keyword"))
            return cls(params, lr=rate, **options)

        given = {"lr": lr, **options}
        calls: dict[str, Callable[[], Any]] = {
            "mapping": lambda: named(params, cls, groups, **given),
            "read-only-mapping": lambda: named(types.MappingProxyType(params), cls, groups, **given),
            "pairs": lambda: named(list(params.items()), cls, groups, **given),
            "generator": lambda: named((pair for pair in params.items()), cls, groups, **given),
            "factory": lambda: named(params, factory, groups, None, lr, "positional", extra="keyword"),
            "partial": lambda: named(params, functools.partial(cls, **given), groups),
            "args": lambda: named(params, cls, groups, None, lr, **options),
            "keywords": lambda: named(named_parameters=params, optimizer_class=cls, param_groups=groups, **given),
            "module": lambda: named(params, cls, groups, module=nn.ParameterList(params.values()), **given),
        }
        return calls[case.variant]()

    twins = Twins(subject, case, watch=(), build=build)
    expect.that(isinstance(twins.theirs.optimizer, torch.optim.Optimizer), "it is no torch.optim.Optimizer")
    twins.train_on()


@clause(
    "named.step",
    "core",
    Program(ops=[STEP, Op(on=[0]), Op("set", options={"lr": 0.5}), Op(how=["zeros"])]),
    Program(optimizer="Momentum", ops=[Op("schedule", how=["step"]), STEP, STEP], **TWO_GROUPS),
    Program(optimizer="LBFGS"),
)
def step(subject: Subject, case: Program) -> None:
    """Updates exactly as the wrapped optimizer does alone. Returns the closure's value. `state` is keyed by
    parameter."""
    twins = Twins(subject, case, watch=("state",)).play()
    outcomes = []

    def step_with_closure(side: Side, value: object, by_keyword: bool) -> None:
        calls = []

        def closure() -> object:
            calls.append(torch.is_grad_enabled())
            side.set_gradients((), "closure", len(calls))
            return value

        returned = side.optimizer.step(closure=closure) if by_keyword else side.optimizer.step(closure)
        outcomes.append({"returned": returned, "grad mode of each call": calls})
        outcomes[-1]["gradients"] = {name: param.grad for name, param in side.params.items()}

    for value, by_keyword in ((torch.tensor(2.5), False), (0.0, True)):
        twins.both(functools.partial(step_with_closure, value=value, by_keyword=by_keyword))
        expect.same("step(closure)", outcomes.pop(), outcomes.pop())
        twins.compare("after a step with a closure")
    if case.optimizer != "LBFGS":
        expect.same("the result of step()", twins.theirs.optimizer.step(), None)


@clause(
    "named.groups.forms",
    "core",
    *(Program(variant=form, ops=[STEP], **TWO_GROUPS) for form in FORMS),
    Program(variant="list", params=[Param("a"), Param("b", group=None)], groups=[{"lr": 0.0}, {}], ops=[STEP]),
)
def group_forms(subject: Subject, case: Program) -> None:
    """A group's `params` is a tensor or any iterable of them, maybe empty. Group options override defaults. Parameters
    in no group are left alone. A warning that groups were given is allowed."""

    def build(params: Any, cls: Any, groups: Any, **options: Any) -> Any:
        groups = groups and [reshaped(group, case.variant) for group in groups]
        return subject.impl.NamedOptimizer(params, cls, tuple(groups) if groups and case.key % 2 else groups, **options)

    Twins(subject, case, watch=("param_groups",), build=build).play().train_on()


def _spoil(group: dict[str, Any], variant: str, position: int, taken: torch.Tensor) -> tuple[Any, type[Exception]]:
    """An invalid group made from a valid one, and the type of its refusal."""
    if variant in ("no-dict", "tensor-for-dict"):
        return group["params"] if variant == "no-dict" else taken, AssertionError
    if variant == "no-params":
        return {key: value for key, value in group.items() if key != "params"}, AssertionError
    intruders = {
        "non-tensor": 1.5,
        "name": "w",
        "foreign": nn.Parameter(torch.ones(5, device=taken.device)),
        "copy": nn.Parameter(taken.detach()),  # equal values and the same memory, but another parameter
        "two-groups": taken,
        "repeated": taken,
    }
    members = list(group["params"])
    members.insert(position % (len(members) + 1), intruders[variant])
    return {**group, "params": members}, TypeError if variant in ("non-tensor", "name") else ValueError


@clause("named.groups.invalid", "core", *(Program(variant=v, target=1, key=1, **TWO_GROUPS) for v in INVALID_GROUPS))
def invalid_groups(subject: Subject, case: Program) -> None:
    """Refuses a group that is no dict or has no `params` (`AssertionError`), a non-tensor (`TypeError`), a parameter
    with no name or in two groups (`ValueError`)."""
    twins = Twins(subject, case, watch=())
    side = Side(subject, case)
    groups: list[Any] = [side.group(*group) for group in twins.layout]
    index = case.target % len(groups)
    elsewhere = [param for group in groups if group is not groups[index] for param in group["params"]]
    if case.variant == "two-groups" and not elsewhere:
        raise Inapplicable("no other group has a parameter")
    groups[index], named = _spoil(groups[index], case.variant, case.key, (elsewhere or [*side.params.values()])[-1])
    expect.refusal(
        f"an invalid group ({case.variant}) at index {index}",
        lambda: subject.impl.NamedOptimizer(side.params, side.wrapped.build, groups, **side.options(twins.options)),
        named,
    )


def _invalid_addition(twins: Twins) -> tuple[Any, type[Exception]]:
    grouped = [name for names, _ in twins.layout for name in names]
    if not grouped:
        raise Inapplicable("no parameter is in a group")
    group = twins.theirs.group(twins.ungrouped(), {"lr": 0.3})
    taken = twins.theirs.params[grouped[twins.case.target % len(grouped)]]
    return _spoil(group, twins.case.variant, twins.case.key, taken)


@clause(
    "named.groups.add",
    "core",
    ADDS_GROUPS.probe,
    *(Program(variant=v, ops=[STEP, Op("add", [1], {"lr": 0.3}), STEP], **_SPARE) for v in INVALID_ADDITIONS),
    *(Program(variant="foreign", ops=[Op("add", [2], how=[form]), STEP, RESUME, STEP], **_SPARE) for form in FORMS),
)
def add_group(subject: Subject, case: Program) -> None:
    """`add_param_group` trains and saves the new parameters under their names. Refuses a non-dict (`AssertionError`)
    and a foreign or repeated parameter (`ValueError`)."""
    twins = Twins(subject, case).play()
    twins.train_on()
    group, named = _invalid_addition(twins)
    expect.refusal(
        f"adding an invalid group ({case.variant})", lambda: twins.theirs.optimizer.add_param_group(group), named
    )


@clause(
    "named.groups.add-atomic",
    "strict",
    *(Program(variant=v, key=2, ops=[STEP], **_SPARE) for v in ("repeated", "foreign", "non-tensor", "no-params")),
)
def add_is_atomic(subject: Subject, case: Program) -> None:
    """A refused `add_param_group` changes nothing."""
    twins = Twins(subject, case, watch=("state_dict", "param_groups")).play()
    group, _ = _invalid_addition(twins)
    try:
        twins.theirs.optimizer.add_param_group(group)
    except Exception:
        twins.compare("after a refused add_param_group")
    else:
        return tally.nothing_compared(left_to="named.groups.add")
    spare = [index for index, param in enumerate(case.params) if param.name in twins.ungrouped()]
    additions = [Op("add", [index]) for index in reversed(spare)] if ADDS_GROUPS.present(subject) else []
    twins.play([STEP, *additions, STEP, STEP])


@clause("named.groups.generator", "strict", Program(ops=[STEP], **TWO_GROUPS))
def group_generator(subject: Subject, case: Program) -> None:
    """`param_groups` may be a generator."""

    def build(params: Any, cls: Any, groups: Any, **options: Any) -> Any:
        lazily = groups and (reshaped(group, case.variant or "list") for group in groups)
        return subject.impl.NamedOptimizer(params, cls, lazily, **options)

    Twins(subject, case, build=build).play().train_on()


def _tied_and_listed_twice(subject: Subject, case: Program) -> None:
    """A group that is made from all the names holds a tied parameter twice. Refusing that is right too."""

    def build(params: dict[str, Any], cls: Any, _: Any, **options: Any) -> Any:
        return subject.impl.NamedOptimizer(params, cls, [{"params": list(params.values())}], **options)

    built: list[Twins] = []
    ungrouped = dataclasses.replace(case, groups=[])
    if not expect.refused("a parameter listed twice", lambda: built.append(Twins(subject, ungrouped, (), build))):
        built[0].play().train_on()


@clause(
    "named.tied",
    "strict",
    *(Program(params=[Param("embed", alias="head"), Param("bias")], ops=[STEP], variant=v) for v in TIES),
)
def tied(subject: Subject, case: Program) -> None:
    """A parameter under two names is stepped once, and its state loads under either name."""
    if case.variant == "listed-twice":
        return _tied_and_listed_twice(subject, case)
    twins = Twins(subject, case).play()
    twins.require_state()
    checkpoint = twins.expected_checkpoint()
    if case.variant == "alias":
        alias = {name: alias for alias, name in twins.plain.aliases.items()}
        checkpoint["state"] = {alias.get(name, name): state for name, state in checkpoint["state"].items()}
    # Which alias an implementation writes into its groups is its own choice.
    checkpoint["param_groups"] = twins.save_to_edit()["param_groups"]
    twins.rebuild()
    twins.stray()
    twins.theirs.optimizer.load_state_dict(checkpoint)
    twins.compare(f"after loading a tied parameter's state under its {case.variant}")
    twins.train_on()
