"""The rules that divide by a root of past squared gradients."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .base import FunctionalOptimizer, State, average_square, buffer, with_decay


@dataclass(eq=False)
class Adagrad(FunctionalOptimizer):
    """Duchi et al. (2011), in the diagonal form."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    foreach: bool | None = None
    _: KW_ONLY
    maximize: bool = False
    differentiable: bool = False
    fused: bool | None = None

    takes_sparse = True
    non_negative = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        rate = float(self.lr) / (1 + (state["step"] - 1) * self.lr_decay)
        total = buffer(state, "sum", param, self.initial_accumulator_value)
        if grad.is_sparse:
            grad = grad.coalesce()  # repeated indices add up before they are squared
            where, values = tuple(grad.indices()), grad.values()
            total[where] += values * values
            param[where] -= rate * (values / (total[where].sqrt() + self.eps))
        else:
            grad = with_decay(grad, param, self.weight_decay)
            param.addcdiv_(grad, total.addcmul_(grad, grad).sqrt().add_(self.eps), value=-rate)


@dataclass(eq=False)
class Adadelta(FunctionalOptimizer):
    """Zeiler (2012), algorithm 1, times a learning rate."""

    lr: float = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0
    foreach: bool | None = None
    _: KW_ONLY
    capturable: bool = False
    maximize: bool = False
    differentiable: bool = False

    non_negative = ("lr", "eps", "weight_decay")

    def validate(self) -> None:
        self.require("rho", 0 <= self.rho <= 1, "in [0, 1]")

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        grad = with_decay(grad, param, self.weight_decay)
        past_moves = buffer(state, "acc_delta", param)
        gradient_rms = average_square(buffer(state, "square_avg", param), grad, self.rho).add(self.eps).sqrt_()
        move = past_moves.add(self.eps).sqrt_().div_(gradient_rms).mul_(grad)
        average_square(past_moves, move, self.rho)
        param.add_(move, alpha=-float(self.lr))


@dataclass(eq=False)
class RMSprop(FunctionalOptimizer):
    """Tieleman and Hinton (2012), with `eps` outside the root. `centered` and `momentum` are from Graves (2013)."""

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    capturable: bool = False
    foreach: bool | None = None
    maximize: bool = False
    differentiable: bool = False

    non_negative = ("lr", "alpha", "eps", "weight_decay", "momentum")

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        grad = with_decay(grad, param, self.weight_decay)
        spread = average_square(buffer(state, "square_avg", param), grad, self.alpha)
        if self.centered:
            mean = buffer(state, "grad_avg", param).lerp_(grad, 1 - self.alpha)
            spread = spread.addcmul(mean, mean, value=-1)
        scale = spread.sqrt().add_(self.eps)
        if self.momentum:
            velocity = buffer(state, "momentum_buffer", param).mul_(self.momentum).addcdiv_(grad, scale)
            param.add_(velocity, alpha=-float(self.lr))
        else:
            param.addcdiv_(grad, scale, value=-float(self.lr))
