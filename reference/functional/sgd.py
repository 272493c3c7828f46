"""Stochastic gradient descent."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .base import FunctionalOptimizer, State, with_decay


@dataclass(eq=False)
class SGD(FunctionalOptimizer):
    """With momentum after Sutskever et al. (2013), but with the learning rate outside the velocity."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = None
    differentiable: bool = False
    fused: bool | None = None

    takes_sparse = True
    non_negative = ("lr", "momentum", "weight_decay")

    def validate(self) -> None:
        if self.nesterov:
            self.require("momentum", self.momentum > 0, "above 0 with nesterov")
            self.require("dampening", self.dampening == 0, "0 with nesterov")

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        direction = with_decay(grad, param, self.weight_decay)
        if self.momentum:
            if state["step"] == 1:
                velocity = state["momentum_buffer"] = direction.clone()  # the first is not dampened
            else:
                velocity = state["momentum_buffer"].mul_(self.momentum).add_(direction, alpha=1 - self.dampening)
            direction = direction.add(velocity, alpha=self.momentum) if self.nesterov else velocity
        param.add_(direction, alpha=-float(self.lr))
