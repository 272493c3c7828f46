"""A named-optimizer case: parameters, an optimizer, and a program of operations. Each feature names its owner."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from conformance.clauses.case import Case, Operation, fixed, possible
from conformance.clauses.ownership import owned

from .optimizers import WRAPPED

if TYPE_CHECKING:
    from .judge import Twins

GLUES = ("/", ",", ".", " ", "|", "", ", ", "\0", ";", "\n", "+", ":", "_", "-")  # that might join a group's names
_DEMANDS = ("live_groups", "stateless", "precision", "identity", "atomic_loads", "atomic_adds")


@dataclass(frozen=True)
class Param:
    name: str = fixed("w")
    shape: tuple[int, ...] = owned("named.step", (2, 3))
    dtype: str = owned("named.step", "float32", by_value=True)
    group: int | None = 0  # wraps around; None: in no group
    frozen: bool = owned("named.step", False)
    transposed: bool = owned("named.step", False)  # not contiguous
    plain_tensor: bool = owned("named.step", False)  # no nn.Parameter
    masked: bool = owned("named.step", False)  # one entry is -inf
    alias: str | None = owned("named.tied", None)  # a second name


class State:
    """Where a program stands. `used` are the case's demands that have had an effect."""

    def __init__(self, case: "Program") -> None:
        self.case, self.wrapped = case, WRAPPED[case.optimizer]
        self.groups = [
            [p.name for p in case.params if p.group is not None and p.group % len(case.groups) == index]
            for index in range(len(case.groups))
        ] or [[param.name for param in case.params]]
        self.frozen = {param.name for param in case.params if param.frozen}
        self.with_state = set(self.grouped if self.wrapped.eager else ())
        self.scheduler, self.hooked, self.loaded, self.rebuilt, self.over = "", *[False] * 4
        self.copied = bool(case.copied)
        self.steps = 0
        self.looked_at: set[str] = set()
        self.used: set[str] = set()

    @property
    def grouped(self) -> list[str]:
        return [name for names in self.groups for name in names]

    @property
    def spare(self) -> list[str]:
        grouped = self.grouped
        return [param.name for param in self.case.params if param.name not in grouped]

    @property
    def trainable(self) -> set[str]:
        return set(self.grouped) - self.frozen

    @property
    def has_other_dtypes(self) -> bool:
        """Whether some state has another dtype than its parameter, or is sparse."""
        dtypes = {param.dtype for param in self.case.params}
        overcounted = self.steps > 256 and "bfloat16" in dtypes  # the count of steps is such state too
        return overcounted or self.wrapped.foreign_state or (self.wrapped.own_dtypes and dtypes != {"float32"})

    @property
    def is_confusable(self) -> bool:
        """Whether two groups would have one key if their names were joined."""
        groups = [sorted(names) for names in self.groups]
        return len(groups) > 1 and any(len(set(map(glue.join, groups))) < len(groups) for glue in GLUES)

    def names(self, indices: list[int]) -> list[str]:
        return list(dict.fromkeys(self.case.params[index % len(self.case.params)].name for index in indices))


class Op(Operation):
    """`run` acts on both sides, and finds the state as it was before the operation."""

    def ready(self, state: State) -> bool:
        return True

    def needs(self, state: State) -> set[str]:
        """The demands without which an implementation need not get it right."""
        return set()

    def change(self, state: State) -> None:
        pass

    def run(self, twins: "Twins") -> None:
        raise NotImplementedError

    def possible(self, state: State) -> bool:
        return not state.over and self.ready(state) and all(getattr(state.case, name) for name in self.needs(state))

    def advance(self, state: State) -> None:
        state.used |= self.needs(state)
        self.change(state)


@dataclass(frozen=True)
class Program(Case):
    """Two steps follow the operations. `tensor_lr` among options stands for an `lr` that is a tensor."""

    optimizer: str = owned("named.step", "Adam", by_value=True)
    options: dict[str, Any] = owned("named.step", {})
    params: list[Param] = field(default_factory=lambda: [Param("b"), Param("a")])
    flat: bool = owned("named.step", False)  # the parameters are slices of one buffer
    scale: float = owned("named.step", 1.0)  # of all gradients
    given: str = owned("named.construct", "", by_value=True)  # the form of named_parameters
    passing: str = owned("named.construct", "", by_value=True)  # how the optimizer and its options are passed
    groups: list[dict[str, Any]] = owned("named.groups.forms", [])  # their options; none: no `param_groups`
    form: str = owned("named.groups.forms", "", by_value=True)  # of each group's `params`
    in_tuple: bool = owned("named.groups.forms", False)
    in_generator: bool = owned("named.groups.generator", False)
    listed_twice: bool = owned("named.tied", False)  # a tied parameter is in its group under both names
    copied: str = owned("named.protocol", "", by_value=True)  # each new optimizer is replaced by its copy at once
    layout: str = owned("named.dtensor.resume", "")  # by fully_shard: rows, columns or hybrid
    # What the case demands beyond core. An operation that needs one is not possible without it.
    live_groups: bool = owned("named.load.live-groups", False)
    stateless: bool = owned("named.load.stateless", False)
    precision: bool = owned("named.load.precision", False)
    identity: bool = owned("named.load.group-identity", False)
    atomic_loads: bool = owned("named.load.atomic", False)
    atomic_adds: bool = owned("named.groups.add-atomic", False)
    ops: list[Op] = field(default_factory=list)

    @property
    def on_ranks(self) -> bool:
        return bool(self.layout)

    def fits(self, world_size: int) -> bool:
        return self.layout != "hybrid" or (world_size >= 4 and world_size % 2 == 0)

    def start(self) -> State:
        return State(self)

    def effective(self) -> Self:
        ops = possible(self.ops, state := self.start()) if self.params else []
        unused: dict[str, Any] = dict.fromkeys(set(_DEMANDS) - state.used, False) if self.params else {}
        if not self.groups:
            unused |= {"form": "", "in_tuple": False, "in_generator": False}
        if not self.groups or all(param.alias is None or param.group is None for param in self.params):
            unused["listed_twice"] = False
        return replace(self, ops=ops, **unused)


@dataclass(frozen=True)
class Redistributed(Program):
    """After its operations it goes through `torch.distributed.checkpoint`, onto the same, fewer or more ranks."""

    onto: str = owned("named.dcp.resume", "")

    def effective(self) -> Self:
        return replace(super().effective(), layout="rows" if self.onto else self.layout)

    @property
    def on_ranks(self) -> bool:
        return True


@dataclass(frozen=True)
class Fsdp(Case):
    """A model under `FullyShardedDataParallel`."""

    nested: bool = False
    sharded_state: bool = False
    original_params: bool = False
    groups: bool = False  # one for each parameter, in another order than the model's
    primed: bool = owned("named.init-state", False)
    hooks: bool = owned("named.protocol", False)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    rows: int = 1


@dataclass(frozen=True)
class Shards(Case):
    """Optimizer state that is a `ShardedTensor`, cut along `dim`. The checkpoint's is recounted or laid out anew."""

    shards: list[Shard] = field(default_factory=lambda: [Shard(0), Shard(1)])
    dim: int = owned("named.shards.load", 0)
    dtype: str = owned("named.shards.load", "float32")
    target: int = 0  # the shard at which the change is made
    overwritten: bool = owned("named.load.in-place", False)  # the checkpoint, after the load
    recount: str = owned("named.shards.count", "", by_value=True)
    relayout: str = owned("named.shards.layout", "", by_value=True)
    atomic: bool = owned("named.shards.atomic", False)

    def effective(self) -> Self:
        return replace(self, atomic=self.atomic and bool(self.recount or self.relayout))


TWO_GROUPS: dict[str, Any] = {
    "params": [Param("c", group=1), Param("b"), Param("a", group=1)],
    "groups": [{"lr": 0.1}, {"lr": 0.02}],
}
