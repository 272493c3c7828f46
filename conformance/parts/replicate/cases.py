"""A `replicate` case: a model as a list of blocks, options, and operations. Each feature names its owner."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.clauses.case import Case, Operation, fixed, possible
from conformance.clauses.ownership import owned

BUFFERED = ("buffers", "batch-norm", "growing", "constant", "codebook", "shuffled", "sync-batch-norm")
SPARSE = ("sparse-embedding", "sparse-bag")
OPTIONS = (
    "bucket_cap_mb",
    "gradient_as_bucket_view",
    "static_graph",
    "find_unused_parameters",
    "init_sync",
    "broadcast_buffers",
    "forward_sync_buffers",
    "skip_all_reduce_unused_params",
)
_GRADIENTS = "replicate.gradients"
_COMPOSE = "replicate.compose"
_OPTIONS = "replicate.options"


def _kind_owner(case: "Training", block: "Block") -> str:
    if block.kind in SPARSE:
        return "replicate.sparse"
    if block.kind not in BUFFERED:
        return _GRADIENTS
    if block.ignored:
        return "replicate.ignored"
    if block.sharded:
        return "replicate.fully-shard"
    return "replicate.buffers"


def _usage_owner(case: "Training", block: "Block") -> str:
    """Without `find_unused_parameters`, only `static_graph` allows an unused block."""
    if case.find_unused_parameters:
        return "replicate.unused"
    return _OPTIONS


def _device_id_owner(case: "Training", _: object) -> str:
    if case.device_id == "none":
        return "replicate.device-id.none"
    return "replicate.device-id"


@dataclass(frozen=True)
class Block:
    """One layer of the model, and what is done with it."""

    kind: str = owned(_kind_owner, "linear", by_value=True)  # a key of layers.LAYERS
    depth: int = owned(_GRADIENTS, 0)  # how many containers it is nested in
    dtype: str | None = owned(_GRADIENTS, None)  # None: the model's
    in_eval: bool = owned(_GRADIENTS, False)  # from before the call
    frozen: str = owned(_COMPOSE, "")  # "all", or "first" for its first parameter
    tied: str = owned(_COMPOSE, "")  # to the block before it, which is alike: "weight", or the whole "module"
    checkpointed: str = owned(_COMPOSE, "", by_value=True)  # "reentrant" or "plain"
    used: str = owned(_usage_owner, "always")  # a key of model.USAGE
    ignored: bool = owned("replicate.ignored", False)
    own_replica: bool = owned("replicate.ignored", False)  # it is ignored, and replicated by itself
    sharded: bool = owned("replicate.fully-shard", False)


@dataclass
class TrainingState:
    """What the operations so far have done, which decides the ones that may follow."""

    case: "Training"
    started: bool = False  # a forward has run
    accumulating: bool = False  # the last backward did not synchronise
    comm_hook: bool = False  # one is registered
    changed: bool = False  # the model has other parameters than it was built with


class Op(Operation):
    """`run` gets each `Side` in turn, whose state is as it was before the operation. See `operations/`."""

    before_call = False  # whether it runs before `replicate`, wherever it stands in the list

    def prepare(self, side: Any) -> None:
        """What it needs done before `replicate`."""

    def run(self, side: Any) -> None:
        raise NotImplementedError


class Early(Op):
    """An operation that is possible only before the first forward."""

    def possible(self, state: TrainingState) -> bool:
        return not state.started

    def phase(self, case: Any) -> int:
        return -2


@dataclass(frozen=True)
class Training(Case):
    """A model, the way in which `replicate` is called on it, and the operations that follow."""

    blocks: list[Block] = field(default_factory=lambda: [Block(), Block()])
    dtype: str = owned(_GRADIENTS, "float32", by_value=True)
    scale: float = owned(_GRADIENTS, 1.0)  # of the loss
    autocast: bool = owned(_GRADIENTS, False)
    before_init: bool = owned(_GRADIENTS, False)  # a first call comes before there is a process group, and may raise
    # With `apart`, the ranks start from different weights. Buffers and ignored blocks always differ by rank.
    apart: bool = owned("replicate.broadcast", False)
    slightly: str = owned("replicate.broadcast", "")  # they differ only in "signs", "last" elements or by "nan"
    init_sync: bool | None = owned("replicate.broadcast", None)
    bucket_cap_mb: float | None = owned(_OPTIONS, None)
    gradient_as_bucket_view: bool | None = owned(_OPTIONS, None)
    static_graph: bool | None = owned(_OPTIONS, None)
    find_unused_parameters: bool | None = owned("replicate.unused", None)
    skip_all_reduce_unused_params: bool | None = owned("replicate.unused", None)
    broadcast_buffers: bool | None = owned("replicate.buffers", None)
    forward_sync_buffers: bool | None = owned("replicate.buffers", None)
    groups: str = owned("replicate.groups", "")  # a key of groups.GROUPINGS
    arguments: str = owned("replicate.in-place", "", by_value=True)  # a key of model.ARGUMENTS
    output: str = owned("replicate.in-place", "", by_value=True)  # a key of model.OUTPUTS
    subclass: bool = owned("replicate.in-place", False)  # of each layer, and of the root with special methods
    siblings: bool = owned(_COMPOSE, False)  # each block is replicated, and not the root
    compiled: str = owned(_COMPOSE, "", by_value=True)  # "outside" or "inside" of `replicate`
    optimizer: str = owned("replicate.training", "")  # a key of side.OPTIMIZERS
    optimizer_first: bool = owned("replicate.training", False)  # it is built before the call
    ignored_in: str = owned("replicate.ignored", "")  # a key of set_up.IGNORED_CONTAINERS
    # DDP's ignore list is set "early", "late" or "beside" ignored_modules, or has each block's "first" parameter only.
    ignore_list: str = owned("replicate.ignore-list", "", by_value=True)
    sharded_late: bool = owned("replicate.fully-shard", False)  # after the call
    device_id: str = owned(_device_id_owner, "", by_value=True)  # a "device", its "index", or "none"
    bad_option: str = owned("replicate.bad-option", "")  # an unknown keyword, which a first call passes
    ops: list[Op] = field(default_factory=list)
    gathered: bool = owned("replicate.fully-shard", False)  # sharded blocks are unsharded before the first forward

    def options(self) -> dict[str, Any]:
        """The keywords of DDP that the case sets."""
        options = {}
        for name in OPTIONS:
            value = getattr(self, name)
            if value is not None:
                options[name] = value
        return options

    def fits(self, world_size: int) -> bool:
        # Every rank compiles for seconds, or holds a huge block a dozen times. A third would show nothing new.
        if self.compiled or any(block.kind == "huge" for block in self.blocks):
            return world_size == 2
        if self.groups.startswith(("halves", "alternate", "mesh-")):
            return world_size >= 4 and world_size % 2 == 0
        return world_size >= 3 or self.groups != "all-but-first"

    def start(self) -> TrainingState:
        return TrainingState(self)

    def effective(self) -> Self:
        resets: dict[str, Any] = {}
        if not self.optimizer:
            resets["optimizer_first"] = False
        if not self.find_unused_parameters:
            resets["skip_all_reduce_unused_params"] = None
        if not self.apart:
            resets["slightly"] = ""
        if not any(block.ignored for block in self.blocks):
            resets |= {"ignored_in": "", "ignore_list": ""}
        if not any(block.sharded for block in self.blocks):
            resets |= {"sharded_late": False, "gathered": False}
        return replace(self, blocks=self._effective_blocks(), ops=possible(self.ops, self.start()), **resets)

    def _effective_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for block in self.blocks:
            may_be_unused = self.find_unused_parameters or (self.static_graph and block.used == "never")
            is_like_previous = bool(blocks) and blocks[-1].kind == block.kind and blocks[-1].dtype == block.dtype
            if block.used != "always" and not may_be_unused:
                block = replace(block, used="always")
            if block.tied and not is_like_previous:
                block = replace(block, tied="")
            if block.own_replica and not block.ignored:
                block = replace(block, own_replica=False)
            blocks.append(block)
        return blocks


@dataclass(frozen=True)
class Container(Case):
    """A key of `containers.CONTAINERS`, or "namesakes" for two classes with one name."""

    kind: str = fixed("Sequential")


@dataclass(frozen=True)
class TensorParallel(Case):
    """A small model that is tensor-parallel over two ranks, and replicated over the rest."""

    apart: bool = owned("replicate.broadcast", False)
    frozen: bool = owned(_COMPOSE, False)
    data_last: bool = False  # the order of the mesh's dimensions
    accumulates: bool = owned("replicate.accumulate", False)
    evaluates: bool = owned(_GRADIENTS, False)  # between the steps
    options: dict[str, Any] = owned(_OPTIONS, {})
    parallel: bool = owned("replicate.tensor-parallel", False)

    def fits(self, world_size: int) -> bool:
        return world_size >= 4 and world_size % 2 == 0
