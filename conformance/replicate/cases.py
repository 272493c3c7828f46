"""A `replicate` case: a model as a list of blocks, options, and a schedule of passes."""

from dataclasses import dataclass, field
from typing import Any

from ..case import Case, count, fixed, shown


@dataclass(frozen=True)
class Block:
    kind: str = shown("linear")  # a key of models.LAYERS
    depth: int = 0  # how many containers it is nested in
    dtype: str | None = None  # None: the model's
    frozen: str = ""  # "all", or "first" for its first parameter
    tied: str = ""  # to the previous block of its kind: "weight", or the whole "module"
    ignored: bool = False
    used: str = "always"  # a key of models.USAGE
    checkpointed: str = ""  # "reentrant" or "plain"
    sharded: bool = False  # by fully_shard


@dataclass(frozen=True)
class Pass:
    """One forward, and a backward if its mode has gradients."""

    mode: str = shown("train")  # train, eval, no_grad, eval-no_grad or inference
    sync: bool = True
    before: str = "none"  # what becomes of the gradients first: set to "none", to "zero", or "keep"
    forwards: int = 1
    toggled: bool = False  # sync is switched between forward and backward, and back afterwards
    interrupted: bool = False  # by a no_grad forward before the backward
    times: int = count(1)
    alternating: bool = False  # sync is switched from each forward to the next

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "eval")


@dataclass(frozen=True)
class Training(Case):
    blocks: list[Block] = field(default_factory=lambda: [Block(), Block()])
    dtype: str = "float32"
    options: dict[str, Any] = field(default_factory=dict)  # of DDP
    passes: list[Pass] = field(default_factory=lambda: [Pass(times=3)])
    scale: float = 1.0  # of the loss
    autocast: bool = False
    groups: str = ""  # a key of contest.GROUPINGS
    variant: str = fixed("")

    def steps(self) -> list[tuple[int, Pass]]:
        return list(enumerate((one for one in self.passes for _ in range(one.times)), 1))

    def fits(self, world_size: int) -> bool:
        if self.variant.startswith("compile"):  # every rank compiles for seconds, and a third would show nothing new
            return world_size == 2
        if any(block.kind == "huge" for block in self.blocks):  # each rank holds it a dozen times
            return world_size == 2
        if self.groups.startswith(("halves", "alternate", "mesh-")) or self.variant.startswith("tensor-parallel"):
            return world_size >= 4 and world_size % 2 == 0
        return world_size >= 3 or self.groups != "all-but-first"
