"""What a trainer has shown after each step: its weights on all ranks, and its loss scale."""

from dataclasses import dataclass, field

from conformance.training.trainers import Weights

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
