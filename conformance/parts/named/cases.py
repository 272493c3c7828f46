"""A named-optimizer case: parameters, an optimizer, and a list of operations.

A field that is declared `owned` names the clause that is blamed if a case fails because of that field.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.clauses.case import Case, Operation, fixed, possible
from conformance.clauses.ownership import owned

from .optimizers import WRAPPED

# An implementation might join a group's names with one of these, to make a key for the group.
SEPARATORS = ("/", ",", ".", " ", "|", "", ", ", "\0", ";", "\n", "+", ":", "_", "-")
_STRICT_FLAGS = ("live_groups", "stateless", "precision", "identity", "atomic_loads", "atomic_adds")


@dataclass(frozen=True)
class Param:
    name: str = fixed("w")
    shape: tuple[int, ...] = owned("named.step", (2, 3))
    dtype: str = owned("named.step", "float32", by_value=True)
    group: int | None = 0  # wraps around; None: in no group
    frozen: bool = owned("named.step", False)
    transposed: bool = owned("named.step", False)  # not contiguous
    plain_tensor: bool = owned("named.step", False)  # a Tensor, not an nn.Parameter
    masked: bool = owned("named.step", False)  # one entry is -inf
    alias: str | None = owned("named.tied", None)  # a second name


class ProgramState:
    """What the operations so far have done to the optimizer. It is tracked without running them."""

    def __init__(self, case: "Program") -> None:
        self.case = case
        self.wrapped = WRAPPED[case.optimizer]
        self.groups = _names_by_group(case)
        self.frozen = {param.name for param in case.params if param.frozen}
        self.with_state: set[str] = set()  # the parameters that have optimizer state
        if self.wrapped.creates_state_in_init:
            self.with_state.update(self.grouped)
        self.looked_at: set[str] = set()  # reading their state has left an entry, which may be empty
        self.steps = 0
        self.scheduler = ""
        self.has_step_hooks = False
        self.loaded = False
        self.rebuilt = False  # the optimizer was replaced by one with other defaults
        self.copied = bool(case.copied)
        self.finished = False  # no operation may follow
        self.used_flags: set[str] = set()  # the case's strict flags that have had an effect

    @property
    def grouped(self) -> list[str]:
        names = []
        for group in self.groups:
            names += group
        return names

    @property
    def ungrouped(self) -> list[str]:
        grouped = self.grouped
        return [param.name for param in self.case.params if param.name not in grouped]

    @property
    def trainable(self) -> set[str]:
        return set(self.grouped) - self.frozen

    @property
    def has_other_dtypes(self) -> bool:
        """Whether some state has another dtype than its parameter, or is sparse."""
        dtypes = {param.dtype for param in self.case.params}
        if self.steps > 256 and "bfloat16" in dtypes:  # bfloat16 cannot hold such a step count
            return True
        return self.wrapped.has_other_dtypes(dtypes)

    @property
    def has_tied_state(self) -> bool:
        """Whether a parameter with two names has optimizer state."""
        return any(param.name in self.with_state for param in self.case.tied_params)

    @property
    def has_ambiguous_groups(self) -> bool:
        """Whether two groups would get the same key if their names were joined by a separator."""
        if len(self.groups) < 2:
            return False
        for separator in SEPARATORS:
            keys = {separator.join(sorted(names)) for names in self.groups}
            if len(keys) < len(self.groups):
                return True
        return False

    def names_at(self, indices: list[int]) -> list[str]:
        """The names of these parameters, each once. An index wraps around."""
        names = []
        for index in indices:
            name = self.case.params[index % len(self.case.params)].name
            if name not in names:
                names.append(name)
        return names

    def add_state(self, names: set[str]) -> None:
        """Note that these parameters have taken a step."""
        if self.wrapped.stateful:
            self.with_state |= names


def _names_by_group(case: "Program") -> list[list[str]]:
    if not case.groups:
        return [[param.name for param in case.params]]
    groups: list[list[str]] = [[] for _ in case.groups]
    for param in case.params:
        if param.group is not None:
            groups[param.group % len(groups)].append(param.name)
    return groups


class Op(Operation):
    """The base of the classes in `operations/`."""

    def ready(self, state: ProgramState) -> bool:
        """Whether the operation makes sense at this point."""
        return True

    def required_flags(self, state: ProgramState) -> set[str]:
        """The strict flags that the case must have, because core does not require this to work."""
        return set()

    def update_state(self, state: ProgramState) -> None:
        pass

    def run(self, pair: Any) -> None:
        """Make the calls on an `OptimizerPair`, and compare. `pair.state` is still the one before this operation."""
        raise NotImplementedError

    def possible(self, state: ProgramState) -> bool:
        if state.finished or not self.ready(state):
            return False
        return all(getattr(state.case, flag) for flag in self.required_flags(state))

    def advance(self, state: ProgramState) -> None:
        state.used_flags |= self.required_flags(state)
        self.update_state(state)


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
    groups: list[dict[str, Any]] = owned("named.groups.forms", [])  # their options; empty: no `param_groups`
    form: str = owned("named.groups.forms", "", by_value=True)  # of each group's `params`
    in_tuple: bool = owned("named.groups.forms", False)
    in_generator: bool = owned("named.groups.generator", False)
    listed_twice: bool = owned("named.tied", False)  # a tied parameter is in its group under both names
    copied: str = owned("named.protocol", "", by_value=True)  # each new optimizer is replaced by its copy at once
    layout: str = owned("named.dtensor.resume", "")  # by fully_shard: rows, columns or hybrid
    # The strict flags: what the case requires beyond core. An operation that needs one is dropped without it.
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

    @property
    def tied_params(self) -> list[Param]:
        return [param for param in self.params if param.alias is not None]

    def fits(self, world_size: int) -> bool:
        return self.layout != "hybrid" or (world_size >= 4 and world_size % 2 == 0)

    def start(self) -> ProgramState:
        return ProgramState(self)

    def effective(self) -> Self:
        changes: dict[str, Any] = {"ops": []}
        if self.params:
            state = self.start()
            changes["ops"] = possible(self.ops, state)
            for flag in _STRICT_FLAGS:
                if flag not in state.used_flags:
                    changes[flag] = False
        if not self.groups:
            changes.update(form="", in_tuple=False, in_generator=False, listed_twice=False)
        if all(param.group is None for param in self.tied_params):
            changes["listed_twice"] = False
        return replace(self, **changes)

    def with_required_flags(self) -> Self:
        """For a case from a reproducer in format 1, which had no strict flags: set those that its operations need."""
        state = replace(self, live_groups=True, precision=True, identity=True).start()
        flags: dict[str, Any] = {}
        for op in self.ops:
            if op.possible(state):
                flags.update(dict.fromkeys(op.required_flags(state), True))
                op.advance(state)
        return replace(self, **flags).effective()


@dataclass(frozen=True)
class Redistributed(Program):
    """After its operations it goes through `torch.distributed.checkpoint`, onto the same, fewer or more ranks."""

    onto: str = owned("named.dcp.resume", "")

    def effective(self) -> Self:
        case = super().effective()
        if self.onto:
            return replace(case, layout="rows")
        return case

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
    primed: bool = owned("named.init-state", False)  # the new optimizer gets its state from init_state()
    hooks: bool = owned("named.protocol", False)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    rows: int = 1


@dataclass(frozen=True)
class Shards(Case):
    """Optimizer state that is a `ShardedTensor`, cut along `dim`.

    `recount` gives the checkpoint another number of local shards, and `relayout` other offsets or sizes.
    """

    shards: list[Shard] = field(default_factory=lambda: [Shard(0), Shard(1)])
    dim: int = owned("named.shards.load", 0)
    dtype: str = owned("named.shards.load", "float32")
    target: int = 0  # the shard at which the change is made
    overwritten: bool = owned("named.load.in-place", False)  # the checkpoint is overwritten after the load
    recount: str = owned("named.shards.count", "", by_value=True)
    relayout: str = owned("named.shards.layout", "", by_value=True)
    atomic: bool = owned("named.shards.atomic", False)

    def effective(self) -> Self:
        return replace(self, atomic=self.atomic and bool(self.recount or self.relayout))


TWO_GROUPS: dict[str, Any] = {
    "params": [Param("c", group=1), Param("b"), Param("a", group=1)],
    "groups": [{"lr": 0.1}, {"lr": 0.02}],
}
