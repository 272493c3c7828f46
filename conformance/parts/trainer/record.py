"""What a trainer has shown after each step: its weights on all ranks, and its loss scale.

The weights are kept whole, for the comparison with plain PyTorch. `TrainerRecord.update` gives them in the format of
`conformance.record`, for the exact comparisons that the part shares with `check_training`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from conformance.compare.gathering import whole
from conformance.record import measuring
from conformance.record.records import Update
from conformance.training.trainers import listed_weights

from .models import RUNNING_BUFFERS

Weights = dict[str, Tensor]
WeightHistory = dict[int, Weights]  # after each step; 0 is the start


@dataclass
class TrainerRecord:
    """Of one stage, or of several that were added up.

    Attributes:
        weights: Rank 0's.
        loss_factors: By step, the largest gradient that reached rank 0's loss. It is a multiple of the loss scale.
        differing_ranks: The weights of each rank that differs from rank 0 in any bit.
    """

    weights: WeightHistory = field(default_factory=dict)
    loss_factors: dict[int, float] = field(default_factory=dict)
    differing_ranks: dict[int, WeightHistory] = field(default_factory=dict)

    def __add__(self, later: "TrainerRecord") -> "TrainerRecord":
        differing_ranks = dict(self.differing_ranks)
        for rank, history in later.differing_ranks.items():
            differing_ranks[rank] = differing_ranks.get(rank, {}) | history
        return TrainerRecord(self.weights | later.weights, self.loss_factors | later.loss_factors, differing_ranks)

    def update(self, step: int, rank: int = 0) -> Update:
        weights = self.differing_ranks.get(rank, {}).get(step, self.weights[step])
        listed = {name: measuring.summarise(_with_one_zero_and_nan(value)) for name, value in weights.items()}
        return Update(listed=listed, running=listed.keys() & RUNNING_BUFFERS)


def _with_one_zero_and_nan(tensor: Tensor) -> Tensor:
    """The clauses take -0.0 for 0.0, and any NaN for any other. A digest would tell them apart."""
    if not tensor.is_floating_point():
        return tensor
    return (tensor + 0.0).masked_fill(tensor.isnan(), torch.nan)


def copy_weights(trainer: Any) -> Weights:
    """Whole copies on the CPU. Collective."""
    weights = listed_weights(trainer)
    copies = {}
    for name in sorted(weights):  # gathering communicates, and each rank may list them in an order of its own
        copies[name] = whole(weights[name].detach()).to_dense().to("cpu", copy=True)
    return _PickledAsBytes((name, copies[name]) for name in weights)


class _PickledAsBytes(dict[str, Tensor]):
    """Pickling a tensor runs `torch.save`, which takes as long as a step of these models."""

    def __reduce__(self) -> tuple[Any, ...]:
        packed = []
        for name, tensor in self.items():
            packed.append((name, tensor.dtype, tensor.shape, bytes(measuring.as_bytes(measuring.on_cpu(tensor)))))
        return _unpack, (packed,)


def _unpack(packed: list[tuple[str, torch.dtype, torch.Size, bytes]]) -> Weights:
    weights = _PickledAsBytes()
    for name, dtype, shape, data in packed:
        if data:
            weights[name] = torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
        else:
            weights[name] = torch.empty(shape, dtype=dtype)
    return weights
