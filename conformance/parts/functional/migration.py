"""Reads the cases of reproducers in format 1, which had a number of `steps` and a `variant` in place of operations."""

import dataclasses
from typing import Any

from conformance.clauses.case import Case, from_data
from conformance.clauses.clause import REGISTERED

from . import operations as ops
from .cases import SPARSE, TAKE_SPARSE, Op, Registry, Trajectory


def migrated(clause: str, data: dict[str, Any]) -> list[Case]:
    """`clause` is its id without the part."""
    if clause == "map":
        return [Registry(algorithm=data.get("algorithm", "SGD"))]
    if clause in ("register", "lookup"):
        pinned = REGISTERED[f"functional.{clause}"].pinned
        return [case for case in pinned if isinstance(case, Registry) and case.kind == data.get("kind", "class")]
    variant, count = data.pop("variant", ""), data.pop("steps", 4)
    absent = [weight.pop("absent", []) for weight in data.get("weights", [])]
    case = from_data(Trajectory, data)
    by_param = clause.startswith("step-param") or variant in ("listed", "with-none", "by-param")
    steps: list[Op] = []
    for number in range(1, count + 1):
        none = [at for at, numbers in enumerate(absent) if number in numbers]
        steps.append(ops.Steps(by_param=by_param and not (variant == "mixed" and number % 2), none=none))
    case = dataclasses.replace(case, positional=clause == "positional", ops=steps)
    if clause.startswith("step-param") and not variant:
        return [
            dataclasses.replace(case, weights=[dataclasses.replace(weight, unlisted=True) for weight in case.weights])
        ]
    if clause == "isolation":
        rivalled = [op for step in steps for op in (ops.Rival(), step)]
        return [dataclasses.replace(case, beside=beside, ops=rivalled) for beside in ("own", "decoys", "reused")]
    if clause == "invalid":
        refused = ops.BuildEmpty() if variant == "no-parameters" else ops.Miscount(variant)
        return [dataclasses.replace(case, ops=[refused, ops.Steps(), refused])]
    if clause == "validation":
        return [Trajectory(algorithm=case.algorithm, ops=[ops.BuildInvalid(case.keywords())])]
    if case.algorithm not in TAKE_SPARSE and any(weight.gradients in SPARSE for weight in case.weights):
        return [dataclasses.replace(case, weights=Trajectory().weights, ops=[ops.RefuseSparse(0), ops.RefuseSparse(1)])]
    return [dataclasses.replace(case, in_ddp=(variant or "one-bucket") * (clause == "in-ddp"))]
