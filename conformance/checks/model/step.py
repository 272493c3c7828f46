"""What the model check records of a step under DDP. The tensors stay in files, so that only one model is in memory."""

from dataclasses import dataclass, field
from typing import Any

from conformance.compare.tolerance import Leeway
from conformance.record.store import Stored


@dataclass
class State:
    weights: dict[str, Stored]
    buffers: dict[str, Stored]


@dataclass
class Gradient:
    """What DDP gave for one parameter. `mass` is the mean of the ranks' absolute values.

    The margins say by how much half of the gradient, and this rank's own, exceed the round-off of the reduction.
    The oracle's gradient is kept only for a step at which it disagrees with DDP.
    """

    value: Stored
    mass: Stored
    halving_margin: float
    own_margin: float
    leeway: Leeway
    oracle: Stored | None = None
    oracle_leeway: float = 0.0


@dataclass
class Step:
    """One rank's step under DDP. `ignored` are the parameters and buffers that DDP was told to leave alone.

    With `syncs_buffers`, its forward starts from rank 0's other buffers.
    """

    batch: Any
    before: State
    after: State
    ignored: set[str]
    syncs_buffers: bool
    gradients: dict[str, Gradient] = field(default_factory=dict)
