"""What the model check sends to its ranks, and what they answer. Importing this needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    """The arguments of `check_model`. The runs hand their tensors to each other through `folder`."""

    build_model: Callable[[], Any]
    build_batch: Callable[[int, int], Any]
    loss: Callable[[Any, Any], Any]
    wrap: Callable[[Any], Any]
    ddp_options: dict[str, Any]
    folder: Path
    compute_dtype: str | None
    reduce_dtype: str | None
    backward: Callable[[Any, Any], object] | None
    gradient: Callable[[Any], Any] | None
    zero_grad: Callable[[Any], object] | None
    may_refuse: bool = False  # the user did not ask for this world size, so `wrap` need not take it


@dataclass
class Comparison:
    """One step on one rank: the first difference of each kind, and what the comparison could have shown.

    `unsure` is a difference that round-off may explain, and `slight` says that 16 bits may explain `gradients`.
    The sets name parameters: those that DDP ignores, those whose gradient is not zero, those for which half of it
    would have failed, and those for which this rank's own would have.
    """

    weights: str = ""
    buffers: str = ""
    gradients: str = ""
    unsure: str = ""
    slight: bool = False
    ignored: set[str] = field(default_factory=set)
    nonzero: set[str] = field(default_factory=set)
    shows_halving: set[str] = field(default_factory=set)
    shows_no_averaging: set[str] = field(default_factory=set)
