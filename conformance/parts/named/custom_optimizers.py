"""Optimizers whose state is valid but unusual, to catch a wrapper that assumes state like Adam's."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim


class CustomOptimizer(optim.Optimizer):
    """A subclass gives the initial state of a parameter, and the direction of its update."""

    def __init__(self, params: Any, lr: float = 0.1) -> None:
        super().__init__(params, {"lr": lr, "differentiable": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("lr", 0) < 0:
            raise ValueError("lr is negative")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure:
            loss = closure()  # in the caller's grad mode, unlike torch.optim
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    for key, value in self.initial_state(param).items():
                        state[key] = value
                param.sub_(group["lr"] * self.direction(param.grad, state))

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        raise NotImplementedError


class PlainNumbers(CustomOptimizer):
    """Keeps no tensor. Its numbers pass through 0 and False, and one starts as an integer and ends as a fraction."""

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"step": 0, "phase": 0, "gain": 1.0, "odd": False, "drift": 0}

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["step"] += 1
        state.update(phase=(state["phase"] + 1) % 3, gain=state["gain"] * 0.9, odd=not state["odd"])
        if state["step"] > 1:
            state["drift"] += 0.25
        return grad * (state["drift"] + state["gain"] + state["phase"] + state["odd"]) / state["step"]


class Factored(CustomOptimizer):
    """Its state has other shapes than the parameter, is not contiguous, and holds infinities."""

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        return {
            "total": param.new_zeros(()),
            "one": param.new_zeros(1),
            "table": param.new_zeros(3, 2).t(),
            "bound": param.new_full((2,), torch.inf),
        }

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["total"].add_(grad.sum())
        state["one"].mul_(0.5).add_(1)
        state["table"].mul_(0.5).add_(torch.arange(6, device=grad.device).view(2, 3) * state["total"])
        return grad + (state["table"][0, 1] - state["one"][0]) / 8


class MasterWeights(CustomOptimizer):
    """Keeps float64, integer and boolean tensors, whatever the parameter's dtype."""

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        return {
            "average": torch.zeros_like(param, dtype=torch.float64),
            "scale": torch.full_like(param, 1.001, dtype=torch.float32),
            "count": torch.tensor(2**53 + 1, device=param.device),
            "mask": torch.zeros_like(param, dtype=torch.bool),
            "codes": torch.zeros_like(param, dtype=torch.uint8),
        }

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["average"].lerp_(grad.double(), 0.1)
        state["scale"].mul_(1.001)
        state["count"].add_(2)
        state["mask"].logical_xor_(grad > 0)
        state["codes"].add_(37)
        return (state["average"] * state["scale"] + state["mask"] + state["count"] % 7).to(grad.dtype)


class PerAxis(CustomOptimizer):
    """Keeps tensors in a list, one for each axis, and in a tuple within a dict. It updates them in place."""

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        axes = [param.new_ones(size) for size in (*param.shape, 1)]
        nested = {"pair": (param.new_ones(2), 2)}
        return {"average": torch.zeros_like(param), "axes": axes, "nested": nested}

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["average"].lerp_(grad, 0.5)
        for statistics in (*state["axes"], state["nested"]["pair"][0]):
            statistics.mul_(0.5).add_(grad.sum().tanh())
        return state["average"] + state["axes"][-1][0]


class Containers(CustomOptimizer):
    """Keeps a growing list, three kinds of dict, a tuple, a string and None."""

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        dicts = {"by_kind": {"seen": 0}, "counts": Counter(), "recent": OrderedDict(a=0, b=1)}
        return {"history": [], **dicts, "pair": (0, 0.0), "mode": "", "nothing": None}

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["history"].append(grad.double() / 3)
        state["by_kind"]["seen"] += 1
        state["counts"][state["mode"]] += 1
        state["recent"].move_to_end("a")
        state.update(pair=(state["pair"][0] + 1, 0.5), mode=state["mode"] + "x")
        return (sum(state["history"]) / (len(state["mode"]) + state["pair"][0])).to(grad.dtype)


class Bookkeeping(CustomOptimizer):
    """Prepares each group itself and counts its steps there. None turns an option off, and one key is an integer."""

    def __init__(self, params: Any, lr: float = 0.1, limit: float | None = 0.25) -> None:
        optim.Optimizer.__init__(self, params, {"lr": lr, "limit": limit, "differentiable": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({"steps": 0, **param_group})

    def _update(self) -> None:
        for group in self.param_groups:
            group["steps"] += 1
        super()._update()

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"average": torch.zeros_like(param), 0: param.new_ones(1)}  # type: ignore[dict-item]

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        steps = max(group["steps"] for group in self.param_groups)
        limit = self.defaults["limit"]
        if limit is not None:
            grad = grad.clamp(-limit, limit)
        return state["average"].lerp_(grad, 0.5) / steps
