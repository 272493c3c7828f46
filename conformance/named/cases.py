"""A named-optimizer case: parameters, an optimizer, and a program of operations.

Indices wrap around, and an operation with nothing to act on does nothing, so every part of a valid case is valid.
"""

from dataclasses import dataclass, field
from typing import Any

from ..case import Case, count, fixed


@dataclass(frozen=True)
class Param:
    name: str = fixed("w")
    shape: tuple[int, ...] = (2, 3)
    dtype: str = "float32"
    group: int | None = 0  # None: in no group
    frozen: bool = False
    transposed: bool = False  # not contiguous
    alias: str | None = None  # a second name


@dataclass(frozen=True)
class Op:
    """`do` is a method of `Twins`. `on` lists parameters, or for `set` a group. `how` lists variations."""

    do: str = fixed("step")
    on: list[int] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    how: list[str] = field(default_factory=list)
    times: int = count(1)


@dataclass(frozen=True)
class Program(Case):
    optimizer: str = fixed("Adam")
    options: dict[str, Any] = field(default_factory=dict)
    params: list[Param] = field(default_factory=lambda: [Param("b"), Param("a")])
    groups: list[dict[str, Any]] = field(default_factory=list)  # their options; none: `param_groups` is not passed
    flat: bool = False  # the parameters are slices of one buffer
    ops: list[Op] = field(default_factory=list)
    # What the clause does with the optimizer afterwards. Each clause names its own variants.
    variant: str = fixed("")
    target: int = 0
    key: int = 0


@dataclass(frozen=True)
class Sharded(Program):
    """A program on parameters that are spread over the ranks."""

    layout: str = "rows"

    def fits(self, world_size: int) -> bool:
        return self.layout != "hybrid" or (world_size >= 4 and world_size % 2 == 0)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    rows: int = 1


@dataclass(frozen=True)
class Shards(Case):
    """Optimizer state that is a `ShardedTensor`, cut along `dim`."""

    shards: list[Shard] = field(default_factory=lambda: [Shard(0), Shard(1)])
    dim: int = 0
    dtype: str = "float32"
    variant: str = fixed("")
    target: int = 0


STEP = Op()
RESUME = Op("resume")
LOOK = Op("look")
TWO_GROUPS: dict[str, Any] = {
    "params": [Param("c", group=1), Param("b"), Param("a", group=1)],
    "groups": [{"lr": 0.1}, {"lr": 0.02}],
}
