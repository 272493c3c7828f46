"""Draws programs for the named optimizer: a set-up, then operations that follow a script."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from conformance.named.cases import LOOK, STEP, Op, Param, Program, Shard, Sharded, Shards
from conformance.named.clauses import loading
from conformance.named.optimizers import WRAPPED, Wrapped

from .space import Choose

Axes = dict[str, Sequence[Any]]

_NAMES = {
    "plain": ["m", "b", "z", "a", "k", "c"],
    "dotted": ["layers.10.weight", "layers.2.weight", "layers.1.weight", "layers.1.weight_g", "layers.1", "head.bias"],
    "wrapper-like": ["module.w", "w", "_orig_mod.w", "module.module.w", "x.module.w", "_fsdp_wrapped_module.w"],
    "reserved": ["state", "params", "step", "lr", "param_groups", "exp_avg"],
    "digits": ["1", "0", "10", "2", "01", "-1"],
    "case-and-space": ["w", "W", " w", "w ", "größe", "权重"],
}
# Each list holds a name that is two others joined.
JOINED = {
    f"joined by {glue!r}": ["a", "b", f"a{glue}b", "c", f"b{glue}c", ""]
    for glue in ("/", ",", ".", " ", "|", "", ", ", "\0", ";", "\n", "+", ":", "_", "-")
}
_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "equal": [(2, 3)] * 6,
    "mixed": [(3,), (2, 3), (1,), (3, 2), (2, 1, 2), (1, 1)],
    "scalars": [(), (), (1,), (), (2,), ()],
    "empty": [(0,), (2, 3), (2, 0), (3,), (0,), (1,)],
    "large": [(70, 64), (3,), (2, 3), (1,), (2,), (3,)],
}
_MATRICES = [(2, 3), (3, 2), (2, 3), (4, 4), (1, 2), (3, 2)]
DTYPES = ("float32", "float64", "bfloat16", "float16", "complex64", "mixed")
GROUPINGS = ("none", "one", "two", "three", "each", "empty", "ungrouped")
_OPTIONS: dict[str, Callable[[Wrapped], dict[str, Any]]] = {
    "usual": lambda wrapped: {},
    "decay": lambda wrapped: {"weight_decay": 0.1} if "weight_decay" in wrapped.decoys else {},
    "all": lambda wrapped: {key: _other(value) for key, value in wrapped.decoys.items()},
    "zero-lr": lambda wrapped: {"lr": 0.0} if not wrapped.sparse else {},
    "awkward-lr": lambda wrapped: {"lr": 1 / 3},
    "tensor-lr": lambda wrapped: {"tensor_lr": 0.2} if wrapped.build is WRAPPED["Adam"].build else {},
}
NOTES = (None, 0, False, "", "decay", [1, 2], (1, (2, 3)), {"a": [0.5]}, float("inf"), 2**60 + 1)
_KERNELS = ("", "foreach", "fused")
EVENTS = ("step", "skip", "zeros", "set", "freeze", "long")

REGISTRY = ["Adam", "AMSGrad", "AdamW", "SGD", "Momentum", "Nesterov", "Adamax", "Adagrad", "Adadelta", "RMSprop"]
REGISTRY += ["CenteredRMSprop", "Rprop"]


def _other(value: Any) -> Any:
    """A valid value that is neither the decoy nor the default."""
    if isinstance(value, tuple):
        return tuple(item * 1.25 for item in value)
    return value if isinstance(value, bool) else value * 1.25


def _params(choose: Choose, wrapped: Wrapped, groups: int, grouping: str, any_dtype: bool) -> list[Param]:
    names, shapes, dtype = (
        (_NAMES | JOINED)[choose("names")],
        _SHAPES[choose.rarely("shapes", 2)],
        choose.rarely("dtype", 2),
    )
    count = choose.rarely("count", 2)
    params = []
    for index in range(count):
        own = DTYPES[index % 4] if dtype == "mixed" else dtype
        free = any_dtype and not wrapped.sparse  # torch cannot add sparse tensors of 16 bits
        if (wrapped.own_dtypes and not free) or (wrapped.real_only and own == "complex64"):
            own = "float32"
        spare = grouping == "ungrouped" and index % 2 == 1
        params.append(
            Param(
                name=names[index % 6] + (f".{index}" if index >= 6 else ""),
                shape=(_MATRICES if wrapped.matrices_only else shapes)[index % 6],
                dtype=own,
                group=None if spare else (count - index) % max(groups - (grouping == "empty"), 1),
            )
        )
    trait, index = choose.rarely("trait"), choose.number(0, count - 1)
    if trait and (count > 1 or trait != "frozen"):
        params[index] = dataclasses.replace(params[index], frozen=trait == "frozen", transposed=trait == "transposed")
    return params


def _setup(choose: Choose, any_dtype: bool = False) -> dict[str, Any]:
    optimizer, grouping = choose("optimizer"), choose("grouping")
    wrapped = WRAPPED[optimizer]
    count = {"none": 0, "one": 1, "two": 2, "three": 3, "each": 12, "empty": 3, "ungrouped": 1}[grouping]
    params = _params(choose, wrapped, count, grouping, any_dtype)
    count = min(count, len(params) + (grouping == "empty"))  # at most one group is empty
    if count:
        params = [
            p if p.group is None else dataclasses.replace(p, group=p.group % (count - (grouping == "empty")))
            for p in params
        ]
    options = _OPTIONS[choose.rarely("options", 2)](wrapped)
    groups = [{"lr": 0.01 * (index + 2)} if index % 3 != 2 else {} for index in range(count)]
    if groups and (choose.wants("note") or choose.chance(3)):
        groups[-1] |= _OPTIONS[choose.among(list(_OPTIONS))](wrapped)
    if choose.wants("note") or (groups and "note" in choose.axes and choose.chance(3)):
        groups = groups or [{}]
        groups[0] |= {"note": choose("note")}
    kernel = choose.rarely("kernel")
    plain = all(p.dtype != "complex64" and not p.transposed for p in params) and "tensor_lr" not in str(
        [options, groups]
    )
    if kernel and plain and optimizer in ("Adam", "AMSGrad", "AdamW"):
        options[kernel] = True
    return {
        "seed": choose.number(0, 99),
        "optimizer": optimizer,
        "options": options,
        "params": params,
        "groups": groups,
    }


def _event(choose: Choose, setup: dict[str, Any], event: str) -> Op:
    index = choose.number(0, 5)
    if event == "set":
        decoys = WRAPPED[setup["optimizer"]].decoys
        options = choose.among([{"lr": 0.05}, {"lr": 0.0}, *({key: _other(value)} for key, value in decoys.items())])
        return Op("set", [index], options)
    if event == "resume":
        return Op("resume", how=sorted({choose("resumption"), *choose.some(loading.RESUMPTIONS, 4)} - {""}))
    if event == "add":
        return Op(
            "add", [index, index + 2][: choose.number(1, 2)], {"lr": 0.07} if choose.chance() else {}, [choose("form")]
        )
    if event == "schedule":
        return Op("schedule", how=[choose("scheduler")])
    simple = {"step": STEP, "skip": Op(on=[index]), "zeros": Op(how=["zeros"]), "freeze": Op("freeze", [index])}
    simple["look"] = LOOK
    return simple.get(event, Op(times=12))


def _ops(choose: Choose, setup: dict[str, Any], script: str) -> list[Op]:
    """`script` is a list of events. `?` stands for a few drawn ones, and `!` for a few that change no option."""
    ops = []
    for word in script.split():
        events = [word]
        if word in "?!":
            events = [choose("event") for _ in range(choose.number(int(choose.wants("event")), 2))]
            events = ["step" if event == "set" and word == "!" else event for event in events]
        ops += [_event(choose, setup, event) for event in events]
    return ops


def setup_axes(optimizers: Sequence[str], accelerated: bool, **others: Sequence[Any]) -> Axes:
    return {
        "optimizer": optimizers,
        "grouping": GROUPINGS,
        "names": list(_NAMES),
        "shapes": list(_SHAPES),
        "dtype": DTYPES,
        "count": (3, 1, 2, 6, 12),
        "trait": ("", "frozen", "transposed"),
        "flat": (False, True),
        "options": list(_OPTIONS),
        "kernel": (*_KERNELS, "capturable") if accelerated else _KERNELS,
        **others,
    }


def program(
    script: str, any_dtype: bool = False, amend: Callable[[Choose, Program], Program] | None = None
) -> Callable[[Choose], Program]:
    def build(choose: Choose) -> Program:
        setup = _setup(choose, any_dtype)
        variant = choose("variant") if "variant" in choose.axes else ""
        places = {"target": choose.number(0, 11), "key": choose.number(0, 11), "flat": choose.rarely("flat")}
        case = Program(**setup, ops=_ops(choose, setup, script), variant=variant, **places)
        return amend(choose, case) if amend else case

    return build


def with_aliases(choose: Choose, case: Program) -> Program:
    """An alias sorts before its name or after it."""
    prefix, tied = choose("alias"), {0, *choose.some(range(len(case.params)), 3)}
    params = [
        dataclasses.replace(p, alias=f"{prefix}{p.name}") if at in tied else p for at, p in enumerate(case.params)
    ]
    return dataclasses.replace(case, params=params)


def with_spares(choose: Choose, case: Program) -> Program:
    params = [dataclasses.replace(p, group=None if at % 2 else 0) for at, p in enumerate(case.params)]
    ops = [dataclasses.replace(op, on=[2 * at + 1 for at in op.on]) if op.do == "add" else op for op in case.ops]
    return dataclasses.replace(case, params=params, groups=case.groups[:1] or [{}], ops=ops)


def with_shared_options(choose: Choose, case: Program) -> Program:
    """The groups start from the same default objects, and each is then given a rate of its own."""
    key = "tensor_lr" if "tensor_lr" in case.options else "lr"
    rates = [Op("set", [index], {key: 0.04 * (index + 1)}) for index in range(len(case.groups))]
    return dataclasses.replace(case, groups=[{} for _ in case.groups], ops=rates + case.ops)


def with_a_late_addition(choose: Choose, case: Program) -> Program:
    """A group is added after a load into the same optimizer, whose defaults are therefore the run's own."""
    case = with_spares(choose, case)
    ops = [dataclasses.replace(op, how=sorted({*op.how, "rewind"})) if op.do == "resume" else op for op in case.ops]
    return dataclasses.replace(case, ops=ops)


def with_confusable_groups(choose: Choose, case: Program) -> Program:
    """[a, b] beside [a/b], or [a, b/c] beside [a/b, c], and maybe several empty groups."""
    places = choose("confusion")
    params = [dataclasses.replace(p, group=places[at], frozen=False) for at, p in enumerate(case.params)]
    groups = [{"lr": 0.01 * (index + 1)} for index in range(max(places) + 1 + choose("empty_groups"))]
    return dataclasses.replace(case, params=params, groups=groups)


def pure_variant(choose: Choose, case: Program) -> Program:
    if case.optimizer == "CenteredRMSprop" and any(param.dtype == "float16" for param in case.params):
        # The default is 0 in float16, and this one keeps a quotient by it in its state.
        case = dataclasses.replace(case, options={"eps": 1e-3, **case.options})
    return dataclasses.replace(case, variant="trains-the-same" if case.optimizer in REGISTRY else "")


def sharded(script: str) -> Callable[[Choose], Sharded]:
    def build(choose: Choose) -> Sharded:
        optimizer, dtype, grouped = choose("optimizer"), choose("dtype"), choose.chance()
        shapes = [choose("shape") for _ in range(choose.number(1, 3))]
        params = [Param(f"layer.{3 - at}", shape, dtype, group=at % 2) for at, shape in enumerate(shapes)]
        setup = {
            "optimizer": optimizer,
            "params": params,
            "groups": [{}, {"lr": 0.02}][: len(params)] if grouped else [],
        }
        variant = choose("variant") if "variant" in choose.axes else ""
        layout = choose("layout") if "layout" in choose.axes else "rows"
        return Sharded(
            **setup, seed=choose.number(0, 99), ops=_ops(choose, setup, script), variant=variant, layout=layout
        )

    return build


def shards(choose: Choose) -> Shards:
    owners = choose("owners")
    rows = [2 if choose("even") else choose.number(2, 4) for _ in owners]
    variant = choose("variant") if "variant" in choose.axes else ""
    cut = [Shard(rank, count) for rank, count in zip(owners, rows, strict=True)]
    return Shards(choose.number(0, 99), cut, choose("dim"), choose("dtype"), variant, choose.number(0, 5))
