"""Converts the cases of reproducers from format 1 to format 2, as plain data.

Format 1 had a number of `steps` and a `variant` in place of operations. Both formats are frozen, so their names and
values are written out here and not imported.
"""

from typing import Any

Data = dict[str, Any]

_ALGORITHMS = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop")
_TAKE_SPARSE = ("SGD", "Adagrad")
_SPARSE = ("sparse", "repeated", "elements", "sometimes")


def migrated(clause_rest: str, case: Data) -> list[Data]:
    """Convert one case.

    Args:
        clause_rest: The clause's id without "functional.".
        case: The stored case in format 1. It is not changed.

    Returns:
        One or more dicts, each with the class name under "kind" and a case in format 2 under "case".
    """
    if clause_rest in ("map", "register", "lookup"):
        return [{"kind": "Registry", "case": data} for data in _registry_cases(clause_rest, case)]
    return [{"kind": "Trajectory", "case": data} for data in _trajectories(clause_rest, case)]


def _registry_cases(clause: str, case: Data) -> list[Data]:
    if clause == "map":
        return [{"algorithm": case.get("algorithm", "SGD")}]
    kind = case.get("kind", "class")
    register, look_up = {"do": "Register"}, {"do": "LookUp"}
    if clause == "register":
        return [
            {"kind": kind, "ops": [register, {**register, "key": 1, "again": True}, register, {**register, "key": 2}]}
        ]
    ops = [look_up, register]
    for arguments in ("", "both", "failing", "", ""):
        ops.append({**look_up, "arguments": arguments})
    cases = [{"kind": kind, "ops": ops}]
    if kind == "class":
        for algorithm in _ALGORITHMS:
            cases.append({"algorithm": algorithm, "ops": [{**look_up, "key": 2}]})
    return cases


def _trajectories(clause: str, case: Data) -> list[Data]:
    fields = dict(case)
    variant, step_count = fields.pop("variant", ""), fields.pop("steps", 4)
    algorithm = fields.get("algorithm", "SGD")
    weights = [dict(weight) for weight in fields.get("weights", [{}, {}])]
    absent = [weight.pop("absent", []) for weight in weights]
    steps = _steps(clause, variant, step_count, absent)
    fields.update(weights=weights, positional=clause == "positional", ops=steps)

    if clause.startswith("step-param") and not variant:
        for weight in weights:
            weight["unlisted"] = True
        return [fields]
    if clause == "isolation":
        ops = []
        for step in steps:
            ops += [{"do": "Rival"}, step]
        return [{**fields, "beside": beside, "ops": ops} for beside in ("own", "decoys", "reused")]
    if clause == "invalid":
        refused = {"do": "Miscount", "how": variant}
        if variant == "no-parameters":
            refused = {"do": "BuildEmpty"}
        return [{**fields, "ops": [refused, {"do": "Steps"}, refused]}]
    if clause == "validation":
        options = fields.get("options", {})
        lr = fields.get("lr", 0.1)
        if lr is not None:
            options = {"lr": lr, **options}
        return [{"algorithm": algorithm, "ops": [{"do": "BuildInvalid", "options": options}]}]
    if algorithm not in _TAKE_SPARSE and any(weight.get("gradients") in _SPARSE for weight in weights):
        del fields["weights"]
        return [{**fields, "ops": [{"do": "RefuseSparse"}, {"do": "RefuseSparse", "at": 1}]}]
    if clause == "in-ddp":
        fields["in_ddp"] = variant or "one-bucket"
    return [fields]


def _steps(clause: str, variant: str, count: int, absent: list[list[int]]) -> list[Data]:
    """`absent` holds, for each weight, the numbers of the steps in which it has no gradient."""
    uses_step_param = clause.startswith("step-param") or variant in ("listed", "with-none", "by-param")
    steps = []
    for number in range(1, count + 1):
        by_param = uses_step_param and not (variant == "mixed" and number % 2 == 1)
        none = [index for index, numbers in enumerate(absent) if number in numbers]
        steps.append({"do": "Steps", "by_param": by_param, "none": none})
    return steps
