"""Turns the cases of reproducers in format 1 into format 2, as plain data.

Format 1 had a list of `passes`, a dict of `options`, and a `variant` whose meaning depended on the clause. The names
below are written out, so that what an old file means does not follow later changes to the cases.
"""

from typing import Any

Data = dict[str, Any]

_CONTAINERS = ("Sequential", "named-Sequential", "ModuleList", "ModuleDict", "namesakes")
_OUTPUTS = ("tuple", "single", "nested", "ordered", "namedtuple", "dataclass", "nothing", "detached")
_ARGUMENTS = ("", "keywords", "extras", "one-tuple", "one-dict", "nothing")
_CHANGES = ("load", "cast", "freeze", "unfreeze", "replace", "assign", "thaw", "materialise", "penalise")
_BAD_DEVICES = ("string", "float", "list")
_CLAUSES_THAT_START_APART = ("broadcast", "groups", "ignored", "ignore-list", "pre-hook", "fully-shard")
_FIRST_OPERATIONS: dict[str, Data] = {
    "assigned-late": {"do": "Change", "kind": "assign"},
    "count-buckets": {"do": "CountBuckets"},
    "hooked": {"do": "CommHook", "kind": "local"},
    "itself": {"do": "RefuseSharded"},
    "before": {"do": "WeightHook", "before_call": True},
    "after": {"do": "WeightHook"},
    "prepended": {"do": "WeightHook", "kind": "prepended"},
}


def migrated(clause_rest: str, case: Data) -> list[Data]:
    """Each result has a class name under "kind" and the data under "case". `clause_rest` is the id without the part."""
    fields = dict(case)
    variant = fields.pop("variant", "")
    options = fields.pop("options", {})
    if clause_rest == "tensor-parallel":
        return [{"kind": "TensorParallel", "case": _tensor_parallel(fields.get("seed", 0), variant, options)}]
    if variant in _CONTAINERS:
        return [{"kind": "Container", "case": {"kind": variant}}]

    passes = _passes(fields.pop("passes", [{"times": 3}]))
    fields |= options
    fields |= _settings(clause_rest, variant)
    if clause_rest == "in-place" and variant:
        return _with_every_signature(fields, variant)
    fields["ops"] = _operations(clause_rest, variant, passes)
    return [{"kind": "Training", "case": fields}]


def _tensor_parallel(seed: int, variant: str, options: Data) -> Data:
    return {
        "seed": seed,
        "apart": True,
        "frozen": "frozen" in variant,
        "data_last": "last" in variant,
        "options": dict(options),
        "parallel": True,
    }


def _with_every_signature(fields: Data, variant: str) -> list[Data]:
    """One old case of `in-place` called forward in all ways, and each way is now a case."""
    output = ""
    if variant == "returns-nothing":
        output = "nothing"
    elif variant in _OUTPUTS:
        output = variant
    cases = []
    for arguments in _ARGUMENTS:
        ops = [{"do": "Watch", "before_call": True}, {"do": "Train", "times": 2}]
        cases.append({"kind": "Training", "case": {**fields, "output": output, "arguments": arguments, "ops": ops}})
    return cases


def _passes(old_passes: list[Data]) -> list[Data]:
    """One operation for each time that a pass ran."""
    passes: list[Data] = []
    for old in old_passes:
        for _ in range(old.get("times", 1)):
            passes.append(_pass(old, is_first=not passes))
    return passes


def _pass(old: Data, is_first: bool) -> Data:
    fields = dict(old)
    fields.pop("times", None)
    mode = fields.pop("mode", "train")
    sync = fields.pop("sync", True)
    if mode in ("train", "eval"):
        kind = "Train" if sync else "Accumulate"
        return {"do": kind, "before": "none", **fields, "in_eval": mode == "eval"}
    if mode == "inference" and is_first:
        return {"do": "InferFirst"}
    return {"do": "Evaluate", "in_eval": mode.startswith("eval"), "sync": sync, "inference": mode == "inference"}


def _settings(clause: str, variant: str) -> Data:
    """The fields that the clause and the variant stood for."""
    settings: Data = {"apart": clause in _CLAUSES_THAT_START_APART}
    if clause == "training":
        settings["optimizer"] = variant
    elif clause == "ignored" and variant != "assigned-late":
        settings["ignored_in"] = variant
    elif clause == "ignore-list":
        settings["ignore_list"] = variant.partition("-")[0] or "early"
    elif clause == "compose":
        settings["siblings"] = variant == "siblings"
        settings["compiled"] = variant.partition("compile-")[2]
    elif clause == "fully-shard":
        settings["sharded_late"] = variant == "sharded-late"
    elif clause == "device-id" and variant in ("device", "index"):
        settings["device_id"] = variant
    elif clause == "device-id.none":
        settings["device_id"] = "none"
    elif clause == "bad-option":
        settings["bad_option"] = variant
    return settings


def _operations(clause: str, variant: str, passes: list[Data]) -> list[Data]:
    if clause == "training":
        if len(passes) > 2:
            return [*passes[:2], {"do": "Restart"}, *passes[2:]]
        return passes
    if clause == "comm-hook":
        return [{"do": "CommHook", "kind": variant}, *passes]
    if clause == "comm-hook.late":
        return [*passes[:1], {"do": "CommHook", "kind": variant, "late": True}, *passes[1:]]
    if clause == "refusals":
        refusals = [{"do": "Refuse", "call": call} for call in ("deepcopy", "parent", "again")]
        if variant == "after-training":
            return [*passes, *refusals]
        return refusals
    if clause == "in-place":
        return [{"do": "Inspect"}, {"do": "Train"}, {"do": "Inspect"}]
    if variant in _CHANGES:
        return [{"do": "Change", "kind": variant}, *passes]
    if variant in _BAD_DEVICES:
        return [{"do": "RefuseDevice", "kind": variant}, *passes]
    if variant in _FIRST_OPERATIONS:
        return [dict(_FIRST_OPERATIONS[variant]), *passes]
    return passes
