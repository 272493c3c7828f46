"""The features of the part `replicate`, and the constraints among them."""

import dataclasses
import inspect
import random
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from conformance.parts.replicate import operations as ops
from conformance.parts.replicate.cases import BUFFERED, SPARSE, Block, Training
from conformance.parts.replicate.model import OUTPUTS_WITHOUT_GRAPH
from conformance.parts.replicate.operations.passes import CLEARINGS
from conformance.parts.replicate.side import OPTIMIZERS
from conformance.runner.settings import Settings

from .design import Among, Design, Feature, Row, Rule, excludes, fields, given, requires

_BOTH = (False, True)
_ON = (None, True)  # an option is left out, or turned on
_OFF = (None, False)
_GRADIENTS = "replicate.gradients"
_PASSES = (ops.Train, ops.Accumulate, ops.Evaluate, ops.Abandon, ops.InferFirst)
_OPERATIONS = (
    *_PASSES,
    ops.Change,
    ops.CommHook,
    ops.Watch,
    ops.WeightHook,
    ops.GradientHook,
    ops.Inspect,
    ops.Reload,
    ops.Restart,
    ops.Bystander,
    ops.Refuse,
    ops.RefuseDevice,
    ops.RefuseSharded,
)
_BLOCK_FEATURES = ("kind", "extreme", "many", "own_buffers", "buffers", "sparse")  # each adds a block
_USED_ALIKE = ("", "never", "first-step", "later-steps")  # by all ranks
# These layers add a parameter last, so its gradient is ready before checkpointing recomputes the rest.
_ADDING_LAST = ("scalar", "slices")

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
    "buffers": Feature(
        ("", "buffers", "batch-norm", "growing", Among("constant", "codebook", "shuffled")),
        "replicate.buffers",
        "Block_kind",
    ),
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
            Among("unsynced", "unsynced-on-rank-1"),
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
    "arguments": ("", "keywords", "extras", Among("one-tuple", "one-dict", "nothing")),
    "output": (
        "",
        Among("tuple", "single", "namedtuple"),
        Among("nested", "ordered"),
        "dataclass",
        Among(*OUTPUTS_WITHOUT_GRAPH),
    ),
    "optimizer": ("", Among(*OPTIMIZERS)),
    "ignored_in": ("", Among("set", "tuple", "reused"), "generator"),
    "ignore_list": ("", Among("early", "first"), "late", "beside"),
    "device_id": Feature(("", Among("device", "index")), "replicate.device-id"),
    "no_device": Feature(("", "none"), "replicate.device-id.none", "device_id"),
    "bad_option": ("", Among("no_such_option", "find_unused_parameter", "bucket_cap", "self")),
    "Train_times": (0, Among(3, 4)),
    "Train_before": ("", *CLEARINGS),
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
    "Change_kind": ("", "cast", "freeze", "unfreeze", "replace", "assign"),
    "CommHook_kind": ("", "local", Among("new-tensor", "new-buffer"), "by-gradient"),
    **dict.fromkeys(("CommHook_late", "CommHook_midway", "Watch_before_call", "WeightHook_before_call"), _BOTH),
    "WeightHook_kind": ("", "prepended", "forward"),
    "GradientHook_kind": ("", "accumulated"),
    "Refuse_call": ("", "parent", Among("again", "other-options")),
}
_MORE_FORWARDS = ("Train_forwards", "Accumulate_forwards", "Train_alternating", "Accumulate_alternating")


def _excludes_values(name: str, other: str, *values: str) -> Rule:
    """If the feature `name` is present, `other` has none of these values."""
    return Rule((name, other), lambda present, value: not present or value not in values)


_CONSTRAINTS: list[Any] = [
    # What a feature acts on.
    requires("Block_used", "find_unused_parameters"),
    requires("never_used", "static_graph"),
    requires("ignored_in", "Block_ignored"),
    requires("ignore_list", "Block_ignored"),
    requires("own_buffers", "Block_ignored"),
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
    lambda broadcast_buffers, buffers: broadcast_buffers is None or buffers,
    lambda forward_sync_buffers, buffers: forward_sync_buffers is None or buffers,
    lambda broadcast_buffers, forward_sync_buffers: broadcast_buffers is None or forward_sync_buffers is None,
    requires("Abandon_no_grad", "Abandon_fails"),
    *excludes("device_id", "no_device"),
    # DDP copies containers as it moves them to the device.
    lambda device_id, arguments: not device_id or arguments in ("", "keywords"),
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
    _excludes_values("find_unused_parameters", "output", "nothing"),
    _excludes_values("static_graph", "output", "nothing", "dataclass"),
    *excludes(
        "Block_checkpointed",
        "Block_tied",
        "find_unused_parameters",
        "WeightHook",
        *_MORE_FORWARDS,
        when=lambda kind: kind == "reentrant",
    ),
    # DDP would take the parameters that one forward left unused for those of the next.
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
    _excludes_values("InferFirst", "buffers", "buffers", "growing"),
    _excludes_values("Evaluate_inference", "buffers", "buffers", "growing"),
    # These layers communicate. If ranks use other layers, their collectives and DDP's come in different orders.
    *excludes("buffers", "Block_used", when=lambda kind: kind == "sync-batch-norm"),
    *excludes("Block_used", "Block_sharded", "own_replica", when=lambda used: used not in _USED_ALIKE),
    lambda buffers, Block_used: buffers != "growing" or Block_used in _USED_ALIKE,  # or its shapes differ by rank
    *excludes("own_buffers", "InferFirst", "Evaluate_inference"),
    # A hook that takes the maximum has no meaning for these gradients.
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
    *excludes("optimizer_first", "Change_kind"),
    *excludes("Restart", "Change_kind"),
    *excludes("Block_sharded", "Change_kind"),
    _excludes_values("GradientHook", "Change_kind", "replace", "assign"),
    lambda Change_kind, never_used: Change_kind != "replace" or not never_used,
    *excludes(
        "Block_sharded", "InferFirst", "Evaluate_inference", "Abandon", "Train_interrupted", "Accumulate_interrupted"
    ),
]


def _order(first: str, second: str) -> Row | None:
    """What it takes for the operation `second` to follow `first`, or None if it cannot."""
    follows_a_forward = first in [kind.__name__ for kind in (*_PASSES, ops.Restart)]
    if follows_a_forward and second in ("Change", "InferFirst"):
        return None
    if first == second == "CommHook":
        return None
    if follows_a_forward and second == "CommHook":
        return {"CommHook_late": True}
    return {}


def _build(row: Row, details: random.Random) -> Training:
    """The order of the random draws here decides which cases a seed gives."""
    blocks = _shuffled_blocks(_block_fields(row, details), details)
    case_fields = {name: value for name, value in fields(row, Training).items() if value is not None}
    case_fields["device_id"] = row["device_id"] or row["no_device"]
    case_fields["sharded_late"] = not row["optimizer_first"] and details.random() < 0.5
    case_fields["gathered"] = row["Block_sharded"] and details.random() < 0.3
    return Training(details.randrange(100), blocks, **case_fields)


def _block_fields(row: Row, details: random.Random) -> list[Row]:
    """The fields of each block that the row asks for."""
    linear: Row = {"kind": "linear"}
    blocks = [linear]
    for name in _BLOCK_FEATURES:
        if name == "own_buffers" and row[name]:
            blocks.append({"kind": "buffers", "ignored": True})
        elif row[name]:
            blocks.append({"kind": row[name]})
    _assign_traits(blocks, row, details)

    if "sharded" in linear:
        # fully_shard alone takes care of that block, so these traits move to a new one.
        moved = {}
        for name in ("ignored", "tied", "used", "checkpointed"):
            if name in linear:
                moved[name] = linear.pop(name)
        blocks.append(moved)
    if row["ignore_list"] == "beside":
        blocks.append({"ignored": True})
    if row["own_replica"]:
        blocks.append({"ignored": True, "own_replica": True})
    return blocks


def _assign_traits(blocks: list[Row], row: Row, details: random.Random) -> None:
    """Each trait, such as being frozen, goes to a block that can have it. One is favoured, so that they meet there."""
    traits = {name: value for name, value in given(row, "Block").items() if value}
    if row["never_used"]:
        traits["used"] = "never"
    favourite = details.choice(blocks)
    for name, value in traits.items():
        candidates = [block for block in blocks if _can_have(block, name, row)]
        if favourite in candidates and details.random() < 0.7:
            favourite[name] = value
        else:
            details.choice(candidates)[name] = value


def _can_have(block: Row, trait: str, row: Row) -> bool:
    kind = block["kind"]
    if trait == "sharded":
        return kind == "linear"
    if trait == "tied":
        return kind in ("linear", "embedding", "conv", *SPARSE)
    if trait == "ignored":
        return kind not in BUFFERED or "ignored" in block  # or the case would lose its synchronised buffers
    if trait == "checkpointed":
        if row["siblings"] and row["Block_checkpointed"] == "plain" and kind in _ADDING_LAST:
            return False  # the block's DDP would be called again in the middle of its reduction, and raises
        return kind not in BUFFERED  # they would be updated twice
    return trait in ("depth", "in_eval", "frozen") or kind not in SPARSE


def _shuffled_blocks(all_fields: list[Row], details: random.Random) -> list[Block]:
    """A tied block gets one before it to be tied to, and a plain block ends the model."""
    blocks = []
    for block_fields in details.sample(all_fields, len(all_fields)):
        block = Block(**block_fields)
        if block.tied:
            blocks.append(Block(block.kind, dtype=block.dtype))
        blocks.append(block)
    return [*blocks, Block()]


def _read(case: Training) -> Iterator[tuple[str, Any]]:
    """The features of a finished case that are no field."""
    yield "own_buffers", any(block.ignored and block.kind in BUFFERED for block in case.blocks)
    yield "never_used", bool(case.static_graph) and any(block.used == "never" for block in case.blocks)


def _build_large(row: Row, details: random.Random) -> Training:
    steps = 2 if row["Block_kind"] == "large" else 1
    return Training(blocks=[Block(row["Block_kind"])], scale=2.0, ops=[ops.Train(steps)])


def _build_large_apart(row: Row, details: random.Random) -> Training:
    return Training(blocks=[Block("huge")], apart=True, scale=2.0, ops=[ops.Evaluate()])


def designs(settings: Settings) -> list[Design]:
    features = dict(_FEATURES)
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        features["forward_sync_buffers"] = (None, False, True)
    if settings.placement.device != "cpu":
        buffers = features["buffers"]
        features["buffers"] = dataclasses.replace(buffers, values=(*buffers.values, "sync-batch-norm"))
    trainings = Design(
        kinds=(Training, Block),
        features=features,
        constraints=_CONSTRAINTS,
        build=_build,
        base=(_GRADIENTS,),
        operations=_OPERATIONS,
        filler=ops.Train,
        order=_order,
        read=_read,
        further={"replicate.unused": 15, "replicate.accumulate": 15, "replicate.buffers": 15},
        explored=2,
        density=0.07,
    )
    # A block beyond DDP's buckets takes a second, so it meets no other feature. The scale marks these cases.
    large = Design(
        kinds=(Training,),
        features={"Block_kind": Feature(("huge", "large"), _GRADIENTS)},
        constraints=[],
        build=_build_large,
        base=(_GRADIENTS,),
        fixed={"scale": 2.0},
    )
    large_apart = Design(
        kinds=(Training,),
        features={"apart": _BOTH},
        constraints=[],
        build=_build_large_apart,
        base=("replicate.broadcast",),
        fixed={"scale": 2.0},
    )
    return [trainings, large, large_apart]
