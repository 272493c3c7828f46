"""The optimizers that get wrapped: those of `torch.optim`, and some whose state is unusual."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, optim

from conformance.parts.functional.cases import ALGORITHMS


class _Custom(optim.Optimizer):
    def __init__(self, params: Any, lr: float = 0.1) -> None:
        super().__init__(params, {"lr": lr, "differentiable": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("lr", 0) < 0:
            raise ValueError("lr is negative")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None  # in the caller's grad mode, unlike torch.optim
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    for key, value in ({} if state else self.create(param)).items():
                        state[key] = value
                    param.sub_(group["lr"] * self.direction(param.grad, state))

    def create(self, param: Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        raise NotImplementedError


class PlainNumbers(_Custom):
    """Keeps no tensor. Its numbers pass through 0 and False, and one starts as an integer and ends as a fraction."""

    def create(self, param: Tensor) -> dict[str, Any]:
        return {"step": 0, "phase": 0, "gain": 1.0, "odd": False, "drift": 0}

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["step"] += 1
        state.update(phase=(state["phase"] + 1) % 3, gain=state["gain"] * 0.9, odd=not state["odd"])
        state["drift"] += 0.25 if state["step"] > 1 else 0
        return grad * (state["drift"] + state["gain"] + state["phase"] + state["odd"]) / state["step"]


class Factored(_Custom):
    """Its state has other shapes than the parameter, is not contiguous, and holds infinities."""

    def create(self, param: Tensor) -> dict[str, Any]:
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


class MasterWeights(_Custom):
    """Keeps float64, integer and boolean tensors, whatever the parameter's dtype."""

    def create(self, param: Tensor) -> dict[str, Any]:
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


class PerAxis(_Custom):
    """Keeps tensors in a list, one for each axis, and in a tuple within a dict. It updates them in place."""

    def create(self, param: Tensor) -> dict[str, Any]:
        axes, nested = [param.new_ones(size) for size in (*param.shape, 1)], {"pair": (param.new_ones(2), 2)}
        return {"average": torch.zeros_like(param), "axes": axes, "nested": nested}

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["average"].lerp_(grad, 0.5)
        for statistics in (*state["axes"], state["nested"]["pair"][0]):
            statistics.mul_(0.5).add_(grad.sum().tanh())
        return state["average"] + state["axes"][-1][0]


class Containers(_Custom):
    """Keeps a growing list, three kinds of dict, a tuple, a string and None."""

    def create(self, param: Tensor) -> dict[str, Any]:
        dicts = {"by_kind": {"seen": 0}, "counts": Counter(), "recent": OrderedDict(a=0, b=1)}
        return {"history": [], **dicts, "pair": (0, 0.0), "mode": "", "nothing": None}

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        state["history"].append(grad.double() / 3)
        state["by_kind"]["seen"] += 1
        state["counts"][state["mode"]] += 1
        state["recent"].move_to_end("a")
        state.update(pair=(state["pair"][0] + 1, 0.5), mode=state["mode"] + "x")
        return (sum(state["history"]) / (len(state["mode"]) + state["pair"][0])).to(grad.dtype)


class Bookkeeping(_Custom):
    """Prepares each group itself and counts its steps there. None turns an option off, and one key is an integer."""

    def __init__(self, params: Any, lr: float = 0.1, limit: float | None = 0.25) -> None:
        optim.Optimizer.__init__(self, params, {"lr": lr, "limit": limit, "differentiable": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({"steps": 0, **param_group})

    def _update(self) -> None:
        for group in self.param_groups:
            group["steps"] += 1
        super()._update()

    def create(self, param: Tensor) -> dict[str, Any]:
        return {"average": torch.zeros_like(param), 0: param.new_ones(1)}  # type: ignore[dict-item]

    def direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        steps, limit = max(group["steps"] for group in self.param_groups), self.defaults["limit"]
        return state["average"].lerp_(grad if limit is None else grad.clamp(-limit, limit), 0.5) / steps


@dataclass(frozen=True)
class Wrapped:
    """`base` options shape the state, so both sides of a load share them. `decoys` are what a load must overwrite."""

    build: Any
    decoys: dict[str, Any] = field(default_factory=dict)
    base: dict[str, Any] = field(default_factory=dict)
    stateful: bool = True
    eager: bool = False  # its constructor creates the state
    own_dtypes: bool = False  # some state is not of the parameter's dtype, unless that is float32
    foreign_state: bool = False  # nor even then, or it is sparse
    real_only: bool = False
    matrices_only: bool = False
    sparse: bool = False

    @property
    def others(self) -> dict[str, Any]:
        """Valid values that are neither the decoys nor the defaults."""

        def other(value: Any) -> Any:
            return tuple(map(other, value)) if isinstance(value, tuple) else value if value is True else value * 1.25

        return {key: other(value) for key, value in self.decoys.items()}

    @property
    def in_registry(self) -> bool:
        return self.build.__name__ in ALGORITHMS

    @property
    def checks_groups(self) -> bool:
        """Whether it refuses a group for its options."""
        return issubclass(self.build, _Custom)

    @property
    def has_momentum(self) -> bool:
        return "betas" in self.decoys or "momentum" in self.base

    @property
    def keeps_tensors(self) -> bool:
        return self.stateful and self.build not in (PlainNumbers, Containers)

    @property
    def differentiable(self) -> bool:
        """Whether it has that option."""
        return self.build not in (optim.Adafactor, optim.Muon, optim.SparseAdam, optim.LBFGS)


_COMMON = {"weight_decay": 0.37, "maximize": True}
_ADAM = {**_COMMON, "betas": (0.3, 0.4), "eps": 0.07}

WRAPPED = {
    "Adam": Wrapped(optim.Adam, _ADAM),
    "AMSGrad": Wrapped(optim.Adam, _ADAM, {"amsgrad": True}),
    "AdamW": Wrapped(optim.AdamW, _ADAM),
    "SGD": Wrapped(optim.SGD, _COMMON, stateful=False),
    "Momentum": Wrapped(optim.SGD, {**_COMMON, "momentum": 0.3}, {"momentum": 0.9}),
    "Nesterov": Wrapped(optim.SGD, {**_COMMON, "momentum": 0.3}, {"momentum": 0.9, "nesterov": True}),
    "Adamax": Wrapped(optim.Adamax, _ADAM),
    "Adagrad": Wrapped(
        optim.Adagrad, {**_COMMON, "lr_decay": 0.3, "eps": 0.07}, {"initial_accumulator_value": 0.1}, eager=True
    ),
    "Adadelta": Wrapped(optim.Adadelta, {**_COMMON, "rho": 0.3, "eps": 0.07}),
    "RMSprop": Wrapped(optim.RMSprop, {**_COMMON, "alpha": 0.3, "eps": 0.07}),
    "CenteredRMSprop": Wrapped(optim.RMSprop, {**_COMMON, "eps": 0.07}, {"centered": True, "momentum": 0.5}),
    "Rprop": Wrapped(optim.Rprop, {"etas": (0.3, 1.7), "step_sizes": (0.01, 0.3), "maximize": True}),
    "RAdam": Wrapped(optim.RAdam, _ADAM),
    "NAdam": Wrapped(optim.NAdam, _ADAM, own_dtypes=True),
    "ASGD": Wrapped(optim.ASGD, _COMMON, {"t0": 1.0}, own_dtypes=True),
    # Its default eps is that of the first parameter's dtype, so the update would depend on the order.
    "Adafactor": Wrapped(optim.Adafactor, _COMMON, {"eps": (1e-3, 1e-3)}, real_only=True, matrices_only=True),
    "Muon": Wrapped(optim.Muon, {"weight_decay": 0.37, "momentum": 0.3}, real_only=True, matrices_only=True),
    "SparseAdam": Wrapped(optim.SparseAdam, {"betas": (0.3, 0.4)}, real_only=True, matrices_only=True, sparse=True),
    "SparseMomentum": Wrapped(
        optim.SGD,
        {"momentum": 0.3},
        {"momentum": 0.9},
        own_dtypes=True,
        foreign_state=True,
        real_only=True,
        matrices_only=True,
        sparse=True,
    ),
    "PlainNumbers": Wrapped(PlainNumbers),
    "Factored": Wrapped(Factored, real_only=True),
    "Bookkeeping": Wrapped(Bookkeeping, base={"limit": None}, real_only=True),
    "PerAxis": Wrapped(PerAxis, real_only=True),
    "MasterWeights": Wrapped(MasterWeights, own_dtypes=True, foreign_state=True, real_only=True),
    "Containers": Wrapped(Containers, own_dtypes=True, foreign_state=True, real_only=True),
    "LBFGS": Wrapped(optim.LBFGS, base={"max_iter": 3}, real_only=True),  # it only steps: resuming it is not required
}
