"""A `replicate` case: a model as a list of blocks, options, and operations. Each feature names its owner."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from conformance.clauses.case import Case, Operation, fixed, possible
from conformance.clauses.ownership import owned

if TYPE_CHECKING:
    from .side import Side

BUFFERED = ("buffers", "batch-norm", "growing", "constant", "codebook", "shuffled", "sync-batch-norm")
SPARSE = ("sparse-embedding", "sparse-bag")
OPTIONS = (
    *("bucket_cap_mb", "gradient_as_bucket_view", "static_graph", "find_unused_parameters", "init_sync"),
    *("broadcast_buffers", "forward_sync_buffers", "skip_all_reduce_unused_params"),
)
_GRADIENTS, _COMPOSE, _OPTIONS = "replicate.gradients", "replicate.compose", "replicate.options"


def _kind_owner(_: "Training", block: "Block") -> str:
    if block.kind in BUFFERED:
        return f"replicate.{'ignored' if block.ignored else 'fully-shard' if block.sharded else 'buffers'}"
    return "replicate.sparse" if block.kind in SPARSE else _GRADIENTS


@dataclass(frozen=True)
class Block:
    kind: str = owned(_kind_owner, "linear", by_value=True)  # a key of layers.LAYERS
    depth: int = owned(_GRADIENTS, 0)  # how many containers it is nested in
    dtype: str | None = owned(_GRADIENTS, None)  # None: the model's
    in_eval: bool = owned(_GRADIENTS, False)  # from before the call
    frozen: str = owned(_COMPOSE, "")  # "all", or "first" for its first parameter
    tied: str = owned(_COMPOSE, "")  # to the block before it, which is alike: "weight", or the whole "module"
    checkpointed: str = owned(_COMPOSE, "", by_value=True)  # "reentrant" or "plain"
    used: str = owned(lambda case, _: "replicate.unused" if case.find_unused_parameters else _OPTIONS, "always")
    ignored: bool = owned("replicate.ignored", False)
    own_replica: bool = owned("replicate.ignored", False)  # it is ignored, and replicated by itself
    sharded: bool = owned("replicate.fully-shard", False)


@dataclass
class State:
    case: "Training"
    started: bool = False  # by a forward
    accumulating: bool = False
    comm_hook: bool = False
    changed: bool = False  # the model has other parameters than it was built with


class Op(Operation):
    """`run` gets each side in turn, and finds the state as it was before the operation."""

    before_call = False  # it comes before `replicate`, wherever it stands

    def prepare(self, side: "Side") -> None:
        """What it needs done before `replicate`."""

    def run(self, side: "Side") -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Training(Case):
    blocks: list[Block] = field(default_factory=lambda: [Block(), Block()])
    dtype: str = owned(_GRADIENTS, "float32", by_value=True)
    scale: float = owned(_GRADIENTS, 1.0)  # of the loss
    autocast: bool = owned(_GRADIENTS, False)
    before_init: bool = owned(_GRADIENTS, False)  # a first call comes before there is a process group, and may raise
    # Without `apart`, ranks start from equal weights. Buffers and ignored blocks always start apart.
    apart: bool = owned("replicate.broadcast", False)
    slightly: str = owned("replicate.broadcast", "")  # apart in their "signs", "last" elements or by "nan"
    init_sync: bool | None = owned("replicate.broadcast", None)
    bucket_cap_mb: float | None = owned(_OPTIONS, None)
    gradient_as_bucket_view: bool | None = owned(_OPTIONS, None)
    static_graph: bool | None = owned(_OPTIONS, None)
    find_unused_parameters: bool | None = owned("replicate.unused", None)
    skip_all_reduce_unused_params: bool | None = owned("replicate.unused", None)
    broadcast_buffers: bool | None = owned("replicate.buffers", None)
    forward_sync_buffers: bool | None = owned("replicate.buffers", None)
    groups: str = owned("replicate.groups", "")  # a key of side.GROUPINGS
    arguments: str = owned("replicate.in-place", "", by_value=True)  # a key of model.ARGUMENTS
    output: str = owned("replicate.in-place", "", by_value=True)  # a key of model.OUTPUTS
    subclass: bool = owned("replicate.in-place", False)  # of each layer, and of the root with special methods
    siblings: bool = owned(_COMPOSE, False)  # each block is replicated, and not the root
    compiled: str = owned(_COMPOSE, "", by_value=True)  # "outside" or "inside" of `replicate`
    optimizer: str = owned("replicate.training", "")
    optimizer_first: bool = owned("replicate.training", False)  # it is built before the call
    ignored_in: str = owned("replicate.ignored", "")  # the container, if not a list
    # It is set "early", "late" or "beside" ignored_modules, or has only the "first" parameter of each block.
    ignore_list: str = owned("replicate.ignore-list", "", by_value=True)
    sharded_late: bool = owned("replicate.fully-shard", False)  # after the call
    device_id: str = owned(lambda case, _: "replicate.device-id" + ".none" * (case.device_id == "none"), "", True)
    bad_option: str = owned("replicate.bad-option", "")  # a first call has it
    ops: list[Op] = field(default_factory=list)
    gathered: bool = owned("replicate.fully-shard", False)  # sharded blocks are, when the first forward begins

    def options(self) -> dict[str, Any]:
        """Those of DDP."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}

    def fits(self, world_size: int) -> bool:
        # Every rank compiles for seconds, or holds a huge block a dozen times. A third would show nothing new.
        if self.compiled or any(block.kind == "huge" for block in self.blocks):
            return world_size == 2
        if self.groups.startswith(("halves", "alternate", "mesh-")):
            return world_size >= 4 and world_size % 2 == 0
        return world_size >= 3 or self.groups != "all-but-first"

    def start(self) -> State:
        return State(self)

    def effective(self) -> Self:
        blocks: list[Block] = []
        for block in self.blocks:
            may_rest = self.find_unused_parameters or (self.static_graph and block.used == "never")
            alike = bool(blocks) and (blocks[-1].kind, blocks[-1].dtype) == (block.kind, block.dtype)
            block = replace(block, own_replica=block.own_replica and block.ignored)
            blocks.append(replace(block, used=block.used if may_rest else "always", tied=block.tied * alike))
        unused: dict[str, Any] = {"optimizer_first": self.optimizer_first and bool(self.optimizer)}
        unused |= {} if any(block.ignored for block in blocks) else {"ignored_in": "", "ignore_list": ""}
        unused |= {} if self.find_unused_parameters else {"skip_all_reduce_unused_params": None}
        unused |= {} if self.apart else {"slightly": ""}
        unused |= {} if any(block.sharded for block in blocks) else {"sharded_late": False, "gathered": False}
        return replace(self, blocks=blocks, ops=possible(self.ops, self.start()), **unused)


@dataclass(frozen=True)
class Container(Case):
    """A module that is not the usual model."""

    kind: str = fixed("Sequential")


@dataclass(frozen=True)
class TensorParallel(Case):
    apart: bool = owned("replicate.broadcast", False)
    frozen: bool = owned(_COMPOSE, False)
    data_last: bool = False  # the order of the mesh's dimensions
    accumulates: bool = owned("replicate.accumulate", False)
    evaluates: bool = owned(_GRADIENTS, False)  # between the steps
    options: dict[str, Any] = owned(_OPTIONS, {})
    parallel: bool = owned("replicate.tensor-parallel", False)

    def fits(self, world_size: int) -> bool:
        return world_size >= 4 and world_size % 2 == 0
