"""How a batch is shared out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Setup:
    """What `build` is told. The default process group exists already."""

    rank: int
    world_size: int
    micro_batches: int
    device: "torch.device"


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    micro_batches: int = 1

    @property
    def pieces(self) -> int:
        return self.ranks * self.micro_batches

    def __lt__(self, other: "Layout") -> bool:
        return (self.pieces, self.ranks) < (other.pieces, other.ranks)

    def __str__(self) -> str:
        batches = f"{self.micro_batches} micro-batch{'es' * (self.micro_batches > 1)}"
        return f"{batches} on {self.ranks} rank{'s' * (self.ranks > 1)}"


ALONE = Layout()
