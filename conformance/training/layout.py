"""How a batch is shared out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setup:
    """What `check_training` passes to `build`. The default process group exists already.

    Attributes:
        rank: Of this process.
        world_size: How many ranks there are.
        micro_batches: How many micro-batches each call of `step` gets.
        device: This rank's `torch.device`. The batches are on it.

    Examples:
        >>> import torch
        >>> def build(setup):
        ...     return torch.nn.Linear(4, 1).to(setup.device)
        >>> build(Setup(rank=0, world_size=1, micro_batches=1, device=torch.device("cpu"))).weight.device.type
        'cpu'
    """

    rank: int
    world_size: int
    micro_batches: int
    device: Any


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    micro_batches: int = 1
    machines: int = 1

    @property
    def pieces(self) -> int:
        return self.ranks * self.micro_batches

    def __lt__(self, other: "Layout") -> bool:
        return (self.pieces, self.ranks) < (other.pieces, other.ranks)

    def __str__(self) -> str:
        batches = counted(self.micro_batches, "micro-batch", "micro-batches")
        text = f"{batches} on {counted(self.ranks, 'rank')}"
        if self.machines > 1:
            text += f" of {self.machines} machines"
        return text


def counted(number: int, singular: str, plural: str = "") -> str:
    if number == 1:
        return f"1 {singular}"
    return f"{number:,} {plural or singular + 's'}"


ALONE = Layout()
