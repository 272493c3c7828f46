"""Resilient backpropagation."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .base import FunctionalOptimizer, State, buffer


@dataclass(eq=False)
class Rprop(FunctionalOptimizer):
    """Riedmiller and Braun (1993), without backtracking: iRprop- of Igel and Hüsken (2000)."""

    lr: float = 1e-2
    etas: tuple[float, float] = (0.5, 1.2)
    step_sizes: tuple[float, float] = (1e-6, 50)
    _: KW_ONLY
    capturable: bool = False
    foreach: bool | None = None
    maximize: bool = False
    differentiable: bool = False

    non_negative = ("lr",)

    def validate(self) -> None:
        self.require("etas", 0 < self.etas[0] < 1 < self.etas[1], "one number in (0, 1) and one above 1")

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        shrink, grow = self.etas
        agreement = grad * buffer(state, "prev", param)
        overshot = agreement < 0
        factor = torch.ones_like(param).masked_fill_(agreement > 0, grow).masked_fill_(overshot, shrink)
        size = buffer(state, "step_size", param, self.lr).mul_(factor).clamp_(*self.step_sizes)
        state["prev"] = grad.masked_fill(overshot, 0)  # after an overshoot, rest for one step
        param.addcmul_(state["prev"].sign(), size, value=-1)
