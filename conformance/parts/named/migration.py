"""Reads the cases of reproducers in format 1, where a `variant` said what the clause did after the operations."""

import dataclasses
from typing import Any

from conformance.clauses.case import Case, from_data

from . import operations as ops
from .cases import Fsdp, Op, Param, Program, Redistributed, Shards
from .operations.refusals import MISMATCHES, RESHAPES, STRANGERS

_PLACES = 64
_GIVEN = {"read-only-mapping": "read-only", "pairs": "pairs", "generator": "generator"}
_PRIMINGS = {
    "looked-at": "after-a-look",
    "some-have-state": "beside-some-state",
    "no-grad": "without-grad",
    "rate-of-zero": "at-a-rate-of-zero",
}
_USES: dict[str, list[Op]] = {
    "zero_grad": [
        ops.ZeroGrad(),
        ops.ZeroGrad("set_to_none=False"),
        ops.ZeroGrad("False"),
        ops.ZeroGrad("set_to_none=True"),
    ],
    "defaults": [ops.ReadDefaults()],
    "step-hooks": [ops.StepHooks()],
    "checkpoint-hooks": [ops.CheckpointHooks()],
    "pickle": [ops.Copy("pickle")],
    "deepcopy": [ops.Copy()],
    "OneCycleLR": [ops.Schedule(momentum="one-cycle-momentum")],
    "GradScaler": [ops.ScaledSteps()],
}


def migrated(clause: str, data: dict[str, Any]) -> list[Case]:
    """`clause` is its id without the part. Where a place was chosen by an index, there is a case for each place."""
    variant, target, key = data.pop("variant", ""), data.get("target", 0), data.pop("key", 0)
    if clause.startswith("shards."):
        change = {"recount" if variant in ("split", "merge", "move") else "relayout": variant}
        return [from_data(Shards, data | change | {"atomic": clause == "shards.atomic", "overwritten": not variant})]
    if clause == "fsdp.resume":
        return [Fsdp(data.get("seed", 0), variant == "nested", "sharded" in variant, "original" in variant)]
    data.pop("target", None)
    earlier = data.pop("ops", [])
    kind, settings = (Redistributed if clause == "dcp.resume" else Program), _settings(clause, variant, key)
    case = from_data(kind, settings | data)
    if variant == "listed-twice":
        case = dataclasses.replace(case, groups=[{}], params=[dataclasses.replace(p, group=0) for p in case.params])
    if clause.startswith("load.") and variant in RESHAPES:  # so that one shape is sure to differ
        case = dataclasses.replace(case, params=[*case.params, Param("an ordinary one")])
    played = [new for op in earlier for new in _operations(case.params, case.groups, op)]
    # These clauses looked at the checkpoint or the state after every operation.
    watching: Any = {"step": [ops.ReadState()], "groups.add": [ops.Save()], "save.format": [ops.Save()]}.get(clause, [])
    played = [new for op in played for new in (op, *watching)]
    return [
        _with_its_demands(dataclasses.replace(case, ops=played + ending))
        for ending in _endings(clause, variant, target, key)
    ]


def _settings(clause: str, variant: str, key: int) -> dict[str, Any]:
    form = "" if variant == "list" else variant
    settings: dict[str, dict[str, Any]] = {
        "construct": {"given": _GIVEN[variant]} if variant in _GIVEN else {"passing": variant * (variant != "mapping")},
        "groups.forms": {"form": form, "in_tuple": bool(key % 2)},
        "groups.generator": {"form": form, "in_generator": True},
        "groups.add-atomic": {"atomic_adds": True},
        "tied": {"listed_twice": variant == "listed-twice"},
        "load.live-groups": {"live_groups": True},
        "load.stateless": {"stateless": True},
        "load.atomic": {"atomic_loads": True},
        "dtensor.resume": {"layout": "rows"},
        "dcp.resume": {"layout": "rows", "onto": variant or "same"},
    }
    return settings.get(clause, {})


def _operations(params: list[Param], groups: list[Any], op: dict[str, Any]) -> list[Op]:
    on, how, options = op.get("on", []), op.get("how", []), op.get("options", {})
    match op.get("do", "step"):
        case "step":
            return [ops.Step(op.get("times", 1), on, float("zeros" not in how))]
        case "set":
            return [ops.SetOption(sum(on), options=options)] if options else []
        case "schedule":
            return [ops.Schedule(momentum=kind) if "momentum" in kind else ops.Schedule(kind) for kind in how[:1]]
        case "freeze":
            return [ops.Freeze(at) for at in on]
        case "look":
            return [ops.Look()]
        case "add":
            spares = [at for at, param in enumerate(params) if param.group is None and groups]
            wanted = [spares.index(at % len(params)) for at in on if at % len(params) in spares]
            return (
                [ops.AddGroup(wanted[0], len(set(wanted)), options, "".join(how[:1]).replace("list", ""))]
                if wanted
                else []
            )
    flags = {
        name: True for name in how if name != "twice" and not ("rewind" in how and name in ("reorder", "defaults"))
    }
    resume = ops.Resume(**flags, again="twice" in how and "rewind" not in how)  # type: ignore[arg-type]
    return [resume, *[ops.Resume(rewind=True, again=True, in_place=True)] * ("twice" in how)]


def _endings(clause: str, variant: str, target: int, key: int) -> list[list[Op]]:
    flaw = "repeated" if variant == "two-groups" else variant
    if variant in MISMATCHES and clause.startswith("load."):
        return [[ops.LoadDamaged(variant, target, at)] for at in range(_PLACES)]
    if variant in RESHAPES and clause.startswith("load."):
        return [[ops.LoadReshaped(variant, at)] for at in range(_PLACES)]
    if variant in STRANGERS:
        return [[ops.LoadUnmatched(variant, target), ops.LoadUnmatched("extra-name")]]
    if clause == "load.missing-state" or variant == "missing-state":
        return [[ops.Step(), ops.LoadAhead(at, variant == "looked-at", overwritten=True)] for at in range(12)]
    if clause == "load.uninitialised" or variant == "uninitialised":
        return [[ops.Step(), ops.LoadTooEarly(bool(key % 2), variant == "looked-at")]]
    endings: dict[str, list[Op]] = {
        "construct": [ops.BuildAnother()],
        "step": [*(ops.Step(closure=how) for how in ("positional", "keyword")), ops.ReadState()],
        "groups.forms": [ops.ReadGroups()],
        "groups.invalid": [ops.BuildInvalid(flaw, target, key)],
        "groups.add": [ops.Step(2), ops.Save(), ops.AddInvalid(flaw, target, key)],
        "groups.add-atomic": [
            ops.AddInvalid(flaw, target, key),
            ops.Step(),
            ops.AddGroup(-1),
            ops.AddGroup(-1),
            ops.Step(),
            ops.Save(),
        ],
        "tied": [ops.Resume(by_alias=variant == "alias")] * (variant != "listed-twice"),
        "save.format": [ops.Save(), ops.Exchange()],
        "load.in-place": [ops.Resume(in_place=True)],
        "load.partial": [ops.LoadPartial(variant, target)],
        "load.scheduler-order": [ops.Resume(before_scheduler=variant == "load-first")],
        "load.group-identity": [ops.Resume(unsorted=True)],
        "init-state": [ops.Step(2), ops.Resume(primed=_PRIMINGS.get(variant, "plainly"))],
        "init-state.pure": [ops.InitState(target, bool(key % 2))],
        "protocol": [*_USES.get(variant, []), ops.SetOption(options={"lr": 0.2})],
    }
    return [endings.get(clause, [])]


def _with_its_demands(case: Program) -> Program:
    """Format 1 left to the clause what a case now says itself."""
    allowed = dataclasses.replace(case, live_groups=True, precision=True, identity=True)
    state, needed = allowed.start(), set()
    for op in (op for op in case.ops if op.possible(state)):
        needed |= op.needs(state)
        op.advance(state)
    return dataclasses.replace(case, **dict.fromkeys(needed, True)).effective()  # type: ignore[arg-type]
