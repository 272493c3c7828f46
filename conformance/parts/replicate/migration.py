"""Reads the cases of reproducers in format 1, which had `passes`, a dict of `options` and a `variant`."""

import dataclasses
from typing import Any

from conformance.clauses.case import Case, from_data

from . import operations as ops
from .cases import Container, Op, TensorParallel, Training
from .containers import CONTAINERS
from .model import ARGUMENTS, OUTPUTS
from .passes import Accumulate, Evaluate, InferFirst, Train


def migrated(clause: str, data: dict[str, Any]) -> list[Case]:
    """`clause` is its id without the part."""
    variant, options = data.pop("variant", ""), data.pop("options", {})
    if clause == "tensor-parallel":
        return [
            TensorParallel(
                data.get("seed", 0), True, "frozen" in variant, "last" in variant, options=options, parallel=True
            )
        ]
    if variant in (*CONTAINERS, "namesakes"):
        return [Container(kind=variant)]
    each = [{**one, "times": 1} for one in data.pop("passes", [{"times": 3}]) for _ in range(one.get("times", 1))]
    passes = [_pass(one, first=at == 0) for at, one in enumerate(each)]
    case = from_data(Training, data | options | _settings(clause, variant))
    if clause == "in-place" and variant:
        output = "nothing" if variant == "returns-nothing" else variant * (variant in OUTPUTS)
        return [
            dataclasses.replace(case, output=output, arguments=how, ops=[ops.Watch(True), Train(2)])
            for how in ARGUMENTS
        ]
    return [dataclasses.replace(case, ops=_operations(clause, variant, passes))]


def _pass(one: dict[str, Any], first: bool) -> Op:
    mode, sync = one.pop("mode", "train"), one.pop("sync", True)
    if mode in ("train", "eval"):
        return (Train if sync else Accumulate)(**{"before": "none", **one}, in_eval=mode == "eval")
    if mode == "inference" and first:
        return InferFirst()
    return Evaluate(in_eval=mode.startswith("eval"), sync=sync, inference=mode == "inference")


def _settings(clause: str, variant: str) -> dict[str, Any]:
    settings: dict[str, dict[str, Any]] = {
        "training": {"optimizer": variant},
        "ignored": {"ignored_in": variant * (variant != "assigned-late")},
        "ignore-list": {"ignore_list": variant.partition("-")[0] or "early"},
        "compose": {"siblings": variant == "siblings", "compiled": variant.partition("compile-")[2]},
        "fully-shard": {"sharded_late": variant == "sharded-late"},
        "device-id": {"device_id": variant * (variant in ("device", "index"))},
        "device-id.none": {"device_id": "none"},
        "bad-option": {"bad_option": variant},
    }
    apart = clause in ("broadcast", "groups", "ignored", "ignore-list", "pre-hook", "fully-shard")
    return {"apart": apart, **settings.get(clause, {})}


def _operations(clause: str, variant: str, passes: list[Op]) -> list[Op]:
    if clause == "training":
        return [*passes[:2], *[ops.Restart()] * (len(passes) > 2), *passes[2:]]
    if clause == "comm-hook.late":
        return [*passes[:1], ops.CommHook(variant, late=True), *passes[1:]]
    if clause == "refusals":
        return [*passes * (variant == "after-training"), *map(ops.Refuse, ("deepcopy", "parent", "again"))]
    if clause == "in-place":
        return [ops.Inspect(), Train(), ops.Inspect()]
    by_variant: dict[str, Op] = {
        **{kind: ops.Change(kind) for kind in ops.CHANGES},
        **{kind: ops.RefuseDevice(kind) for kind in ops.BAD_DEVICES},
        "assigned-late": ops.Change("assign"),
        "count-buckets": ops.CountBuckets(),
        "hooked": ops.CommHook("local"),
        "itself": ops.RefuseSharded(),
        "before": ops.WeightHook(before_call=True),
        "after": ops.WeightHook(),
        "prepended": ops.WeightHook("prepended"),
    }
    first = ops.CommHook(variant) if clause == "comm-hook" else by_variant.get(variant)
    return [first, *passes] if first else passes
