"""The features of the part `replicate`, and the constraints among them."""

import dataclasses
import inspect
import random
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from conformance.parts.replicate import operations as ops
from conformance.parts.replicate import passes
from conformance.parts.replicate.cases import BUFFERED, SPARSE, Block, Training
from conformance.parts.replicate.model import ARGUMENTS, KEPT, USAGE
from conformance.parts.replicate.side import OPTIMIZERS
from conformance.runner.settings import Settings

from .design import Among, Design, Feature, Row, Rule, excludes, fields, given, requires

_BOTH, _ON, _OFF = (False, True), (None, True), (None, False)
_GRADIENTS = "replicate.gradients"
_PASSES = (passes.Train, passes.Accumulate, passes.Evaluate, passes.Abandon, passes.InferFirst)
_OPERATIONS = (
    *_PASSES,
    *(ops.Change, ops.CommHook, ops.Watch, ops.WeightHook, ops.GradientHook, ops.Inspect, ops.Reload, ops.Restart),
    *(ops.Bystander, ops.Refuse, ops.RefuseDevice, ops.RefuseSharded),
)
_KINDS = ("kind", "extreme", "many", "own_buffers", "buffers", "sparse")  # each adds a block
_USED_ALIKE = ("", "never", "first-step", "later-steps")  # by all ranks
_ADDING_LAST = ("scalar", "slices")  # a parameter, whose gradient is ready before checkpointing recomputes the rest

_FEATURES: dict[str, Any] = {
    "kind": Feature(
        (
            "",
            Among("conv", "attention", "embedding", "layer-norm"),
            "scalar",
            "channels-last",
            "dropout",
            "complex",
            "slices",
            "quantised",
            "unsaved",
        ),
        _GRADIENTS,
        "Block_kind",
    ),
    "extreme": Feature(("", "near-overflow", "near-underflow", "non-finite", "zero"), _GRADIENTS, "Block_kind"),
    "many": Feature(("", "many"), _GRADIENTS, "Block_kind", costly=1),
    "own_buffers": Feature(_BOTH, "replicate.ignored"),
    "buffers": Feature(("", *BUFFERED[:3], Among(*BUFFERED[3:-1])), "replicate.buffers", "Block_kind"),
    "sparse": Feature(("", Among(*SPARSE)), "replicate.sparse", "Block_kind"),
    "Block_depth": (0, Among(1, 3)),
    "Block_dtype": (None, Among("float64", "bfloat16")),
    "Block_in_eval": _BOTH,
    "Block_frozen": ("", "first", "all"),
    "Block_tied": ("", "weight", "module"),
    "Block_checkpointed": ("", "plain", "reentrant"),
    "Block_used": Feature(
        (
            "",
            "never",
            Among("rank-0", "other-ranks"),
            Among("first-step", "later-steps"),
            "in-turn",
            Among(*list(USAGE)[7:]),
        ),
        "replicate.unused",
    ),
    "never_used": Feature(_BOTH, "replicate.options"),
    "Block_ignored": _BOTH,
    "Block_sharded": Feature(_BOTH, costly=1),
    "dtype": ("float32", "float64", "bfloat16", "float16"),
    "scale": (None, Among(1e-12, 1e-3), Among(1e4, 1e12)),
    **dict.fromkeys(("autocast", "apart", "subclass", "siblings", "optimizer_first"), _BOTH),
    "bucket_cap_mb": (None, Among(1e-5, 1e-4)),
    **dict.fromkeys(("gradient_as_bucket_view", "static_graph", "find_unused_parameters"), _ON),
    "init_sync": _OFF,
    "slightly": ("", Among("signs", "last", "nan")),
    "skip_all_reduce_unused_params": _ON,
    "own_replica": Feature(_BOTH, path="Block_own_replica"),
    "broadcast_buffers": (None, False, True),
    "groups": ("", Among("world", "mesh"), "alone", "all-but-first"),
    "arguments": ("", "keywords", "extras", Among(*list(ARGUMENTS)[3:])),
    "output": ("", Among("tuple", "single", "namedtuple"), Among("nested", "ordered"), "dataclass", Among(*KEPT)),
    "optimizer": ("", Among(*OPTIMIZERS)),
    "ignored_in": ("", Among("set", "tuple", "reused"), "generator"),
    "ignore_list": ("", Among("early", "first"), "late", "beside"),
    "device_id": Feature(("", Among("device", "index")), "replicate.device-id"),
    "no_device": Feature(("", "none"), "replicate.device-id.none", "device_id"),
    "bad_option": ("", Among("no_such_option", "find_unused_parameter", "bucket_cap", "self")),
    "Train_times": (0, Among(3, 4)),
    "Train_before": ("", *passes.CLEARINGS),
    "Train_forwards": (0, Among(2, 3)),
    **dict.fromkeys(("Train_in_eval", "Train_probed", "Train_interrupted", "Train_toggled"), _BOTH),
    "Train_alternating": _BOTH,
    "Accumulate_times": Feature((0, 2), "replicate.accumulate"),
    "Accumulate_before": Feature(("", "keep", "zero"), "replicate.accumulate"),
    "Accumulate_toggled": _BOTH,
    "Accumulate_interrupted": Feature(_BOTH, "replicate.accumulate"),
    "Accumulate_forwards": (0, 2),
    "Accumulate_alternating": _BOTH,
    "Evaluate_times": (0, 2),
    **dict.fromkeys(("Evaluate_in_eval", "Evaluate_inference", "Abandon_fails", "Abandon_no_grad"), _BOTH),
    **dict.fromkeys(("Evaluate_sync", "Abandon_sync"), _OFF),
    "Bystander_sync": Feature(_OFF, "replicate.compose"),
    "Change_kind": ("", *list(ops.CHANGES)[1:6]),
    "CommHook_kind": ("", "local", Among("new-tensor", "new-buffer"), "by-gradient"),
    **dict.fromkeys(("CommHook_late", "CommHook_midway", "Watch_before_call", "WeightHook_before_call"), _BOTH),
    "WeightHook_kind": ("", *list(ops.WEIGHT_HOOKS)[1:]),
    "GradientHook_kind": ("", "accumulated"),
    "Refuse_call": ("", "parent", Among("again", "other-options")),
}
_MORE_FORWARDS = ("Train_forwards", "Accumulate_forwards", "Train_alternating", "Accumulate_alternating")

_CONSTRAINTS: list[Any] = [
    # What a feature acts on.
    requires("Block_used", "find_unused_parameters"),
    requires("never_used", "static_graph"),
    *(requires(name, "Block_ignored") for name in ("ignored_in", "ignore_list", "own_buffers")),
    lambda ignored_in, ignore_list: not ignored_in or ignore_list in ("", "beside"),
    requires("slightly", "apart"),
    requires("CommHook_midway", "CommHook_late"),
    lambda slightly, init_sync: not slightly or init_sync is None,
    lambda skip_all_reduce_unused_params, Block_used: not skip_all_reduce_unused_params or Block_used == "never",
    *excludes("skip_all_reduce_unused_params", "CommHook", "WeightHook", "Change_kind", "Block_tied"),
    *excludes(
        "own_replica", "siblings", "Change_kind", "WeightHook", "static_graph", "ignore_list", "Abandon", "Train_probed"
    ),
    *excludes("Train_probed", "static_graph", "Block_sharded", "Block_checkpointed"),
    requires("optimizer_first", "optimizer"),
    *(
        Rule((name, "buffers"), lambda option, buffers: option is None or buffers)
        for name in ("broadcast_buffers", "forward_sync_buffers")
    ),
    lambda broadcast_buffers, forward_sync_buffers: broadcast_buffers is None or forward_sync_buffers is None,
    requires("Abandon_no_grad", "Abandon_fails"),
    *excludes("device_id", "no_device"),
    lambda device_id, arguments: (
        not device_id or arguments in ("", "keywords")
    ),  # DDP copies containers as it moves them
    # What plain PyTorch and DDP cannot do.
    lambda autocast, dtype: not autocast or dtype != "float16",
    *excludes(
        "static_graph",
        "find_unused_parameters",
        "Accumulate",
        "Abandon",
        "Train_interrupted",
        "Train_toggled",
        *_MORE_FORWARDS,
        "WeightHook",
        "sparse",
    ),
    *(
        Rule((name, "output"), lambda on, output: not on or output != "nothing")
        for name in ("find_unused_parameters", "static_graph")
    ),
    lambda static_graph, output: not static_graph or output != "dataclass",
    *excludes(
        "Block_checkpointed",
        "Block_tied",
        "find_unused_parameters",
        "WeightHook",
        *_MORE_FORWARDS,
        when="reentrant".__eq__,
    ),
    # It would take the parameters that one forward left unused for those of the next.
    *excludes("Block_used", "Train_alternating", "Accumulate_alternating"),
    lambda Block_used, Abandon, Abandon_fails: not (Block_used and Abandon) or Abandon_fails,
    *excludes("sparse", "gradient_as_bucket_view", "optimizer", "find_unused_parameters"),
    lambda sparse, dtype, autocast: not sparse or ("16" not in dtype and not autocast),
    lambda sparse, CommHook, CommHook_kind: not (sparse and CommHook) or CommHook_kind == "local",
    *excludes(
        "buffers",
        "Train_interrupted",
        "Accumulate_interrupted",
        *_MORE_FORWARDS,
        when=lambda kind: kind in ("batch-norm", "constant"),
    ),
    *(
        Rule((name, "buffers"), lambda on, buffers: not on or buffers not in ("buffers", "growing"))
        for name in ("InferFirst", "Evaluate_inference")
    ),
    # These layers communicate. If ranks use other layers, their collectives and DDP's come in different orders.
    *excludes("buffers", "Block_used", when="sync-batch-norm".__eq__),
    *excludes("Block_used", "Block_sharded", "own_replica", when=lambda used: used not in _USED_ALIKE),
    lambda buffers, Block_used: buffers != "growing" or Block_used in _USED_ALIKE,  # or its shapes differ by rank
    *excludes("own_buffers", "InferFirst", "Evaluate_inference"),
    # A maximum has no meaning for these.
    lambda CommHook, CommHook_kind, extreme: (
        not CommHook or CommHook_kind in ("local", "by-gradient") or extreme not in ("non-finite", "near-overflow")
    ),
    lambda CommHook, kind: not CommHook or kind != "complex",
    lambda CommHook, scale, dtype: not CommHook or dtype != "float16" or scale != 1e4,
    # Each sibling sees its own block alone, and all ranks must call it.
    *excludes(
        "siblings",
        "Block_tied",
        "Block_used",
        "never_used",
        "Block_ignored",
        "Block_sharded",
        "WeightHook",
        "Refuse",
        "bad_option",
        "InferFirst",
        "device_id",
    ),
    lambda siblings, Change_kind: not siblings or Change_kind in ("", "cast"),
    # The model must stay the one that the optimizer, a hook or a checkpoint was made for.
    *(
        Rule((name, "Change_kind"), lambda on, kind: not on or not kind)
        for name in ("optimizer_first", "Restart", "Block_sharded")
    ),
    *(
        Rule((name, "Change_kind"), lambda on, kind: not on or kind not in ("replace", "assign"))
        for name in ("GradientHook",)
    ),
    lambda Change_kind, never_used: Change_kind != "replace" or not never_used,
    *excludes(
        "Block_sharded", "InferFirst", "Evaluate_inference", "Abandon", "Train_interrupted", "Accumulate_interrupted"
    ),
]


def _order(first: str, second: str) -> Row | None:
    """Some are possible only before the first forward, and some only once."""
    starts = first in [kind.__name__ for kind in (*_PASSES, ops.Restart)]
    if (second in ("Change", "InferFirst") and starts) or first == second == "CommHook":
        return None
    return {"CommHook_late": True} if second == "CommHook" and starts else {}


def _build(row: Row, details: random.Random) -> Training:
    """Each trait of a block goes to one that can have it. The same one is likely, so that they meet there."""
    kinds = ["buffers" if name == "own_buffers" else row[name] for name in _KINDS if row[name]]
    blocks: list[Row] = [{"kind": kind} for kind in ["linear", *kinds]]
    plain, traits = blocks[0], {name: value for name, value in given(row, "Block").items() if value}
    if row["own_buffers"]:
        next(block for block in blocks if block["kind"] == "buffers")["ignored"] = True
    if row["never_used"]:
        traits["used"] = "never"
    favourite = details.choice(blocks)
    for name, value in traits.items():
        able = [block for block in blocks if _can_have(block, name, row)]
        (favourite if favourite in able and details.random() < 0.7 else details.choice(able))[name] = value
    if "sharded" in plain:  # fully_shard takes care of it alone
        blocks.append({name: plain.pop(name) for name in ("ignored", "tied", "used", "checkpointed") if name in plain})
    if row["ignore_list"] == "beside":
        blocks.append({"ignored": True})
    blocks += [{"ignored": True, "own_replica": True}] * row["own_replica"]
    found: list[Block] = []
    for block in details.sample(blocks, len(blocks)):
        found += [Block(block.get("kind", "linear"), dtype=block.get("dtype"))] * ("tied" in block) + [Block(**block)]
    found.insert(1 if len(found) == 1 else len(found), Block())
    own = {name: value for name, value in fields(row, Training).items() if value is not None}
    own |= {"device_id": row["device_id"] or row["no_device"]}
    own |= {"sharded_late": not row["optimizer_first"] and details.random() < 0.5}
    own |= {"gathered": row["Block_sharded"] and details.random() < 0.3}
    return Training(details.randrange(100), found, **own)


def _can_have(block: Row, trait: str, row: Row) -> bool:
    kind = block["kind"]
    if trait in ("tied", "sharded"):
        return kind == "linear" or (trait == "tied" and kind in ("embedding", "conv", *SPARSE))
    if trait == "ignored":
        return kind not in BUFFERED or "ignored" in block  # or the case would lose its synchronised buffers
    if trait == "checkpointed":
        if row["siblings"] and row["Block_checkpointed"] == "plain" and kind in _ADDING_LAST:
            return False  # the block's DDP would be called again in the middle of its reduction, and raises
        return kind not in BUFFERED  # they would be updated twice
    return trait in ("depth", "in_eval", "frozen") or kind not in SPARSE


def _read(case: Training) -> Iterator[tuple[str, Any]]:
    yield "own_buffers", any(block.ignored and block.kind in BUFFERED for block in case.blocks)
    yield "never_used", bool(case.static_graph) and any(block.used == "never" for block in case.blocks)


def designs(settings: Settings) -> list[Design]:
    features = dict(_FEATURES)
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        features["forward_sync_buffers"] = (None, False, True)
    if settings.placement.device != "cpu":
        features["buffers"] = dataclasses.replace(
            features["buffers"], values=(*features["buffers"].values, BUFFERED[-1])
        )
    trainings = Design(
        kinds=(Training, Block),
        features=features,
        constraints=_CONSTRAINTS,
        build=_build,
        base=(_GRADIENTS,),
        operations=_OPERATIONS,
        filler=passes.Train,
        order=_order,
        read=_read,
        further={"replicate.unused": 15, "replicate.accumulate": 15, "replicate.buffers": 15},
        explored=2,
        density=0.07,
    )
    # A block beyond DDP's buckets takes a second, and meets little else.
    huge = Design(
        (Training,),
        {"Block_kind": Feature(("huge", "large"), _GRADIENTS)},
        [],
        lambda row, _: Training(
            blocks=[Block(row["Block_kind"])], scale=2.0, ops=[passes.Train(1 + (row["Block_kind"] == "large"))]
        ),
        (_GRADIENTS,),
        fixed={"scale": 2.0},
    )
    huge_apart = Design(
        (Training,),
        {"apart": _BOTH},
        [],
        lambda row, _: Training(blocks=[Block("huge")], apart=True, scale=2.0, ops=[passes.Evaluate()]),
        ("replicate.broadcast",),
        fixed={"scale": 2.0},
    )
    return [trainings, huge, huge_apart]
