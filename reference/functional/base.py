"""What the eight algorithms share: options, gradients as arguments, and state by parameter."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

State = dict[str, Any]


@dataclass(eq=False)
class FunctionalOptimizer:
    """A subclass lists its options as fields, in the order of its `torch.optim` class, and writes `update`.

    `foreach`, `fused`, `capturable` and `differentiable` choose among kernels in `torch.optim`. They are accepted so
    that calls carry over, and every rule here has the one plain form.
    """

    params: Iterable[Tensor]
    _: KW_ONLY
    _allow_empty_param_list: bool = False

    takes_sparse: ClassVar[bool] = False
    non_negative: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        self.params = self._params = list(self.params)
        if not self._params and not self._allow_empty_param_list:
            raise ValueError("params is empty: pass parameters, or _allow_empty_param_list=True to use step_param")
        self.state: dict[Tensor, State] = defaultdict(dict)
        lr = vars(self)["lr"]
        if isinstance(lr, Tensor):
            self.require("lr", lr.numel() == 1, "a single number")
            vars(self)["lr"] = lr.view(())  # or it would not broadcast to a parameter without dimensions
        for option in self.non_negative:
            self.require(option, getattr(self, option) >= 0, "at least 0")
        if getattr(self, "fused", None) and getattr(self, "foreach", None):
            raise RuntimeError("fused and foreach are both set: choose one")
        self.validate()

    def validate(self) -> None:
        """Refuse option values beyond those that `non_negative` covers."""

    def require(self, option: str, holds: bool, valid: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__} needs {option} to be {valid}, and got {getattr(self, option)!r}")

    def step(self, gradients: Iterable[Tensor | None]) -> None:
        """Update each of `params` by the gradient at its position. None skips it."""
        gradients = list(gradients)
        if len(gradients) != len(self._params):
            raise ValueError(
                f"got {len(gradients)} gradients for {len(self._params)} parameters: pass None for those to skip"
            )
        self._step(zip(self._params, gradients, strict=True))

    def step_param(self, param: Tensor, grad: Tensor | None) -> None:
        """Update one parameter, which need not be among `params`."""
        self._step([(param, grad)])

    def update(self, param: Tensor, grad: Tensor, state: State) -> None:
        """The rule, on real tensors. It must neither change nor keep `grad`. `state["step"]` counts from 1."""
        raise NotImplementedError

    @torch.no_grad()
    def _step(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        present = [(param, grad) for param, grad in pairs if grad is not None]
        has_sparse = any(grad.is_sparse for _, grad in present)
        if has_sparse and (not self.takes_sparse or vars(self)["weight_decay"]):
            raise RuntimeError("only SGD and Adagrad take sparse gradients, without weight_decay: pass grad.to_dense()")
        for param, grad in present:
            state = self.state[param]
            state["step"] = state.get("step", 0) + 1
            if vars(self)["maximize"]:
                grad = -grad
            self.update(_as_real(param), _as_real(grad), state)


def _as_real(tensor: Tensor) -> Tensor:
    """A complex number is optimized as two real ones."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def buffer(state: State, key: str, like: Tensor, start: float = 0.0) -> Tensor:
    """`state[key]`, which the first call creates."""
    if key not in state:
        state[key] = torch.full_like(like, float(start))
    return state[key]


def with_decay(grad: Tensor, param: Tensor, weight_decay: float) -> Tensor:
    """The gradient of the loss plus an L2 penalty."""
    if weight_decay:
        return grad.add(param, alpha=weight_decay)
    return grad


def average_square(average: Tensor, value: Tensor, decay: float) -> Tensor:
    """average ← decay · average + (1 - decay) · value²"""
    return average.mul_(decay).addcmul_(value, value, value=1 - decay)
