"""What the model check records of a step under DDP. The tensors stay in files, so that only one model is in memory."""

from dataclasses import dataclass, field
from typing import Any

from conformance.compare.tolerance import RoundOff
from conformance.record.store import Stored


@dataclass
class StoredModel:
    weights: dict[str, Stored]
    buffers: dict[str, Stored]


@dataclass
class StoredGradient:
    """What DDP gave for one parameter.

    The two margins say by how much a wrong gradient exceeds the round-off of the reduction: see
    `tolerance.detection_margin`. The oracle's gradient is kept only for a step at which it disagrees with DDP.
    """

    value: Stored
    abs_sum: Stored  # the mean of the ranks' absolute values
    halving_margin: float  # for half of the gradient
    unaveraged_margin: float  # for this rank's own gradient
    round_off: RoundOff
    oracle: Stored | None = None
    oracle_round_off: float = 0.0


@dataclass
class StoredStep:
    """One rank's forward and backward under DDP."""

    batch: Any
    before: StoredModel
    after: StoredModel
    ignored: set[str]  # the parameters and buffers on DDP's ignore list
    syncs_buffers: bool  # the forward starts from rank 0's buffers, except for the ignored ones
    gradients: dict[str, StoredGradient] = field(default_factory=dict)
