"""A functional case: an algorithm, its options, and the gradients that it is fed."""

from dataclasses import dataclass, field
from typing import Any

from ..case import Case, count, fixed, shown

ALGORITHMS = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop")
WITH_STEP_PARAM = ALGORITHMS[:3]
TAKE_SPARSE = ("SGD", "Adagrad")


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...] = (4,)
    dtype: str = shown("float32")
    # random, steady (one sign), alternating, fading, gaps (some zeros), zeros, nan (one element, once),
    # late (zeros until the last two steps), sparse (some rows), repeated (sparse, with rows that come twice)
    gradients: str = "random"
    absent: list[int] = field(default_factory=list)  # steps without a gradient, counted from 1
    transposed: bool = False
    from_zero: bool = False  # so that the weight's own round-off hides nothing of the first updates
    plain_tensor: bool = False  # no nn.Parameter, and requires no grad
    view: str = ""  # the gradient is passed as one: strided, transposed, or conjugate (if it is complex)


@dataclass(frozen=True)
class Trajectory(Case):
    algorithm: str = fixed("SGD")
    lr: float | None = fixed(0.1)  # None leaves it to the default
    options: dict[str, Any] = field(default_factory=dict)
    weights: list[Weight] = field(default_factory=lambda: [Weight(), Weight()])
    steps: int = count(4)
    scale: float = 1.0  # of the gradients
    flat: bool = False  # the parameters are slices of one buffer
    variant: str = fixed("")

    def keywords(self) -> dict[str, Any]:
        return dict(self.options) if self.lr is None else {"lr": self.lr, **self.options}


@dataclass(frozen=True)
class Key(Case):
    kind: str = fixed("class")
