"""Adam and its two variants."""

from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from .base import FunctionalOptimizer, State, average_square, buffer, with_decay


@dataclass(eq=False)
class _Moments(FunctionalOptimizer):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _: KW_ONLY
    maximize: bool = False
    capturable: bool = False
    differentiable: bool = False

    non_negative = ("lr", "eps", "weight_decay")

    def validate(self) -> None:
        self.require("betas", all(0 <= beta < 1 for beta in self.betas), "two numbers in [0, 1)")

    def descend(self, param: Tensor, grad: Tensor, state: State, scale: Tensor) -> None:
        """Move against the bias-corrected mean gradient, divided by `scale`."""
        beta1 = float(self.betas[0])
        mean = buffer(state, "exp_avg", param).lerp_(grad, 1 - beta1)
        param.addcdiv_(mean, scale, value=-float(self.lr) / (1 - beta1 ** state["step"]))


@dataclass(eq=False)
class Adam(_Moments):
    """Kingma and Ba (2015), algorithm 1. `amsgrad` is from Reddi et al. (2018)."""

    amsgrad: bool = False
    _: KW_ONLY
    foreach: bool | None = None
    fused: bool | None = None
    decoupled_weight_decay: bool = False

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        if self.decoupled_weight_decay:
            param.mul_(1 - self.lr * self.weight_decay)
        else:
            grad = with_decay(grad, param, self.weight_decay)
        beta2 = float(self.betas[1])
        square = average_square(buffer(state, "exp_avg_sq", param), grad, beta2)
        if self.amsgrad:
            square = buffer(state, "max_exp_avg_sq", param).clamp_(min=square)
        correction = 1 - beta2 ** state["step"]
        self.descend(param, grad, state, square.sqrt().div_(correction**0.5).add_(self.eps))


@dataclass(eq=False)
class AdamW(Adam):
    """Loshchilov and Hutter (2019): decay shrinks the weight and stays out of the moments."""

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, init=False)


@dataclass(eq=False)
class Adamax(_Moments):
    """Kingma and Ba (2015), algorithm 2, with `eps` inside the maximum."""

    lr: float = 2e-3
    foreach: bool | None = None

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        grad = with_decay(grad, param, self.weight_decay)
        peak = buffer(state, "exp_inf", param).mul_(self.betas[1]).clamp_(min=grad.abs().add_(self.eps))
        self.descend(param, grad, state, peak)
