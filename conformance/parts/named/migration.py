"""Converts the cases of reproducers from format 1 to format 2, as plain data.

In format 1, a `variant` said what the clause did after the operations. Both formats are frozen, so their names and
values are written out here and not imported.
"""

from typing import Any

Data = dict[str, Any]

_TARGETS = 64  # format 1 chose what to damage in another way, so each place that it may have meant gets a case
_DEFAULT_PARAMS = [{"name": "b"}, {"name": "a"}]
_CHECKPOINT_FLAWS = (
    *("missing-key", "extra-key", "renamed-key"),
    *("missing-option", "extra-option", "renamed-option"),
    *("number", "list", "none"),
)
_RESHAPES = ("longer", "scalar", "row", "ones", "leading-one", "flat", "transposed", "shorter")
_UNMATCHED_KINDS = (
    *("prefixed", "one-renamed", "extra-name", "ungrouped"),
    *("extra-group", "extra-empty-group", "merged", "split"),
)
_GIVEN = {"read-only-mapping": "read-only", "pairs": "pairs", "generator": "generator"}
_PRIMED = {
    "looked-at": "after-a-look",
    "some-have-state": "beside-some-state",
    "no-grad": "without-grad",
    "rate-of-zero": "at-a-rate-of-zero",
}
_PROTOCOL_OPS: dict[str, list[Data]] = {
    "zero_grad": [
        {"do": "ZeroGrad"},
        {"do": "ZeroGrad", "arguments": "set_to_none=False"},
        {"do": "ZeroGrad", "arguments": "False"},
        {"do": "ZeroGrad", "arguments": "set_to_none=True"},
    ],
    "defaults": [{"do": "ReadDefaults"}],
    "step-hooks": [{"do": "StepHooks"}],
    "checkpoint-hooks": [{"do": "CheckpointHooks"}],
    "pickle": [{"do": "Copy", "how": "pickle"}],
    "deepcopy": [{"do": "Copy"}],
    "OneCycleLR": [{"do": "Schedule", "momentum": "one-cycle-momentum"}],
    "GradScaler": [{"do": "ScaledSteps"}],
}
# These clauses compared the state or the checkpoint after every operation.
_AFTER_EACH_OP = {"step": "ReadState", "groups.add": "Save", "save.format": "Save"}


def migrated(clause_rest: str, case: Data) -> list[Data]:
    """Convert one case.

    Format 1 did not record which strict flags the operations need. `Program.with_required_flags` adds them.

    Args:
        clause_rest: The clause's id without "named.".
        case: The stored case in format 1. It is not changed.

    Returns:
        One or more dicts, each with the class name under "kind" and a case in format 2 under "case".
    """
    fields = dict(case)
    variant, key = fields.pop("variant", ""), fields.pop("key", 0)
    if clause_rest.startswith("shards."):
        change = "recount" if variant in ("split", "merge", "move") else "relayout"
        fields.update({change: variant, "atomic": clause_rest == "shards.atomic", "overwritten": not variant})
        return [{"kind": "Shards", "case": fields}]
    if clause_rest == "fsdp.resume":
        fsdp = {
            "seed": fields.get("seed", 0),
            "nested": variant == "nested",
            "sharded_state": "sharded" in variant,
            "original_params": "original" in variant,
        }
        return [{"kind": "Fsdp", "case": fsdp}]

    target, old_ops = fields.pop("target", 0), fields.pop("ops", [])
    fields = {"params": _DEFAULT_PARAMS, **_clause_fields(clause_rest, variant, key), **fields}
    if variant == "listed-twice":
        fields["groups"] = [{}]
        fields["params"] = [{**param, "group": 0} for param in fields["params"]]
    if clause_rest.startswith("load.") and variant in _RESHAPES:  # so that one shape is sure to differ
        fields["params"] = [*fields["params"], {"name": "an ordinary one"}]
    ops = []
    for old_op in old_ops:
        for op in _converted_op(old_op, fields):
            ops.append(op)
            if clause_rest in _AFTER_EACH_OP:
                ops.append({"do": _AFTER_EACH_OP[clause_rest]})
    kind = "Redistributed" if clause_rest == "dcp.resume" else "Program"
    trials = []
    for ending in _endings(clause_rest, variant, target, key):
        trials.append({"kind": kind, "case": {**fields, "ops": ops + ending}})
    return trials


def _op(name: str, **fields: Any) -> Data:
    return {"do": name, **fields}


def _clause_fields(clause: str, variant: str, key: int) -> Data:
    """The fields that format 1 left to the clause and the variant."""
    if clause == "construct" and variant in _GIVEN:
        return {"given": _GIVEN[variant]}
    if clause == "construct" and variant != "mapping":
        return {"passing": variant}
    form = "" if variant == "list" else variant
    by_clause: dict[str, Data] = {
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
    return by_clause.get(clause, {})


def _converted_op(old: Data, case: Data) -> list[Data]:
    on, how, options = old.get("on", []), old.get("how", []), old.get("options", {})
    match old.get("do", "step"):
        case "step":
            scale = 0.0 if "zeros" in how else 1.0
            return [_op("Step", times=old.get("times", 1), skip=on, scale=scale)]
        case "set" if options:
            return [_op("SetOption", group=sum(on), options=options)]
        case "schedule" if how and "momentum" in how[0]:
            return [_op("Schedule", momentum=how[0])]
        case "schedule" if how:
            return [_op("Schedule", kind=how[0])]
        case "set" | "schedule":
            return []
        case "freeze":
            return [_op("Freeze", param=at) for at in on]
        case "look":
            return [_op("Look")]
        case "add":
            return _converted_add(on, how, options, case)
    return _converted_resume(how)


def _converted_add(on: list[int], how: list[str], options: Data, case: Data) -> list[Data]:
    """Format 1 counted among all parameters, and format 2 counts among those in no group."""
    params = case["params"]
    ungrouped = [at for at, param in enumerate(params) if param.get("group", 0) is None]
    chosen = []
    for at in on:
        if at % len(params) in ungrouped:
            chosen.append(ungrouped.index(at % len(params)))
    if not chosen or not case.get("groups"):
        return []
    form = ""
    if how and how[0] != "list":
        form = how[0]
    return [_op("AddGroup", first=chosen[0], size=len(set(chosen)), options=options, form=form)]


def _converted_resume(how: list[str]) -> list[Data]:
    flags = dict.fromkeys(how, True)
    twice = flags.pop("twice", False)
    if "rewind" in flags:  # these two are about a new optimizer
        flags.pop("reorder", None)
        flags.pop("defaults", None)
    ops = [_op("Resume", **flags, again=twice and "rewind" not in flags)]
    if twice:
        ops.append(_op("Resume", rewind=True, again=True, in_place=True))
    return ops


def _endings(clause: str, variant: str, target: int, key: int) -> list[list[Data]]:
    """What the clause did after the case's own operations. Each ending makes one case."""
    looked_at = variant == "looked-at"
    if clause.startswith("load.") and variant in _CHECKPOINT_FLAWS:
        return [[_op("LoadDamaged", flaw=variant, target=target, key=at)] for at in range(_TARGETS)]
    if clause.startswith("load.") and variant in _RESHAPES:
        return [[_op("LoadReshaped", how=variant, target=at)] for at in range(_TARGETS)]
    if variant in _UNMATCHED_KINDS:
        return [[_op("LoadUnmatched", kind=variant, target=target), _op("LoadUnmatched", kind="extra-name")]]
    if clause == "load.missing-state" or variant == "missing-state":
        return [[_op("Step"), _op("LoadAhead", target=at, looked_at=looked_at, overwritten=True)] for at in range(12)]
    if clause == "load.uninitialised" or variant == "uninitialised":
        return [[_op("Step"), _op("LoadTooEarly", stepped=bool(key % 2), looked_at=looked_at)]]
    if clause == "tied" and variant == "listed-twice":
        return [[]]

    flaw = "repeated" if variant == "two-groups" else variant
    add_invalid = _op("AddInvalid", flaw=flaw, taken=target, position=key)
    add_last = _op("AddGroup", first=-1)
    by_clause = {
        "construct": [_op("BuildAnother")],
        "step": [_op("Step", closure="positional"), _op("Step", closure="keyword"), _op("ReadState")],
        "groups.forms": [_op("ReadGroups")],
        "groups.invalid": [_op("BuildInvalid", flaw=flaw, group=target, position=key)],
        "groups.add": [_op("Step", times=2), _op("Save"), add_invalid],
        "groups.add-atomic": [add_invalid, _op("Step"), add_last, add_last, _op("Step"), _op("Save")],
        "tied": [_op("Resume", by_alias=variant == "alias")],
        "save.format": [_op("Save"), _op("Exchange")],
        "load.in-place": [_op("Resume", in_place=True)],
        "load.partial": [_op("LoadPartial", omit=variant, target=target)],
        "load.scheduler-order": [_op("Resume", before_scheduler=variant == "load-first")],
        "load.group-identity": [_op("Resume", unsorted=True)],
        "init-state": [_op("Step", times=2), _op("Resume", primed=_PRIMED.get(variant, "plainly"))],
        "init-state.pure": [_op("InitState", without_gradient=target, twice=bool(key % 2))],
        "protocol": [*_PROTOCOL_OPS.get(variant, []), _op("SetOption", options={"lr": 0.2})],
    }
    return [by_clause.get(clause, [])]
