"""The optimizers that get wrapped, and what the cases need to know about each."""

from dataclasses import dataclass, field
from typing import Any

from torch import optim

from conformance.parts.functional.cases import ALGORITHMS

from .custom_optimizers import Bookkeeping, Containers, CustomOptimizer, Factored, MasterWeights, PerAxis, PlainNumbers


@dataclass(frozen=True)
class WrappedOptimizer:
    cls: Any
    # The optimizer that loads a checkpoint is built with these, so a load that fails to restore an option shows.
    wrong_options: dict[str, Any] = field(default_factory=dict)
    # These decide which state there is, so the optimizers that save and load both have them.
    base_options: dict[str, Any] = field(default_factory=dict)
    stateful: bool = True
    creates_state_in_init: bool = False
    float32_state: bool = False  # some state is float32, whatever the parameter's dtype
    mixed_state: bool = False  # some state is sparse, or has another dtype even than a float32 parameter
    real_only: bool = False
    matrices_only: bool = False
    sparse: bool = False  # its gradients are

    @property
    def nondefault_options(self) -> dict[str, Any]:
        """Valid values that are neither the defaults nor the `wrong_options`."""
        options: dict[str, Any] = {}
        for key, value in self.wrong_options.items():
            if value is True:
                options[key] = True
            elif isinstance(value, tuple):
                options[key] = tuple(item * 1.25 for item in value)
            else:
                options[key] = value * 1.25
        return options

    def has_other_dtypes(self, param_dtypes: set[str]) -> bool:
        """Whether some state has another dtype than its parameter, or is sparse."""
        return self.mixed_state or (self.float32_state and param_dtypes != {"float32"})

    @property
    def has_functional_form(self) -> bool:
        return self.cls.__name__ in ALGORITHMS

    @property
    def validates_groups(self) -> bool:
        """Whether its `add_param_group` refuses invalid options."""
        return issubclass(self.cls, CustomOptimizer)

    @property
    def has_momentum(self) -> bool:
        return "betas" in self.wrong_options or "momentum" in self.base_options

    @property
    def keeps_tensors(self) -> bool:
        return self.stateful and self.cls not in (PlainNumbers, Containers)

    @property
    def has_differentiable_option(self) -> bool:
        return self.cls not in (optim.Adafactor, optim.Muon, optim.SparseAdam, optim.LBFGS)


_COMMON = {"weight_decay": 0.37, "maximize": True}
_ADAM = {**_COMMON, "betas": (0.3, 0.4), "eps": 0.07}

WRAPPED = {
    "Adam": WrappedOptimizer(optim.Adam, _ADAM),
    "AMSGrad": WrappedOptimizer(optim.Adam, _ADAM, {"amsgrad": True}),
    "AdamW": WrappedOptimizer(optim.AdamW, _ADAM),
    "SGD": WrappedOptimizer(optim.SGD, _COMMON, stateful=False),
    "Momentum": WrappedOptimizer(optim.SGD, {**_COMMON, "momentum": 0.3}, {"momentum": 0.9}),
    "Nesterov": WrappedOptimizer(optim.SGD, {**_COMMON, "momentum": 0.3}, {"momentum": 0.9, "nesterov": True}),
    "Adamax": WrappedOptimizer(optim.Adamax, _ADAM),
    "Adagrad": WrappedOptimizer(
        optim.Adagrad,
        {**_COMMON, "lr_decay": 0.3, "eps": 0.07},
        {"initial_accumulator_value": 0.1},
        creates_state_in_init=True,
    ),
    "Adadelta": WrappedOptimizer(optim.Adadelta, {**_COMMON, "rho": 0.3, "eps": 0.07}),
    "RMSprop": WrappedOptimizer(optim.RMSprop, {**_COMMON, "alpha": 0.3, "eps": 0.07}),
    "CenteredRMSprop": WrappedOptimizer(optim.RMSprop, {**_COMMON, "eps": 0.07}, {"centered": True, "momentum": 0.5}),
    "Rprop": WrappedOptimizer(optim.Rprop, {"etas": (0.3, 1.7), "step_sizes": (0.01, 0.3), "maximize": True}),
    "RAdam": WrappedOptimizer(optim.RAdam, _ADAM),
    "NAdam": WrappedOptimizer(optim.NAdam, _ADAM, float32_state=True),
    "ASGD": WrappedOptimizer(optim.ASGD, _COMMON, {"t0": 1.0}, float32_state=True),
    # Its default eps is that of the first parameter's dtype, so the update would depend on the order.
    "Adafactor": WrappedOptimizer(optim.Adafactor, _COMMON, {"eps": (1e-3, 1e-3)}, real_only=True, matrices_only=True),
    "Muon": WrappedOptimizer(optim.Muon, {"weight_decay": 0.37, "momentum": 0.3}, real_only=True, matrices_only=True),
    "SparseAdam": WrappedOptimizer(
        optim.SparseAdam, {"betas": (0.3, 0.4)}, real_only=True, matrices_only=True, sparse=True
    ),
    "SparseMomentum": WrappedOptimizer(
        optim.SGD,
        {"momentum": 0.3},
        {"momentum": 0.9},
        mixed_state=True,
        real_only=True,
        matrices_only=True,
        sparse=True,
    ),
    "PlainNumbers": WrappedOptimizer(PlainNumbers),
    "Factored": WrappedOptimizer(Factored, real_only=True),
    "Bookkeeping": WrappedOptimizer(Bookkeeping, base_options={"limit": None}, real_only=True),
    "PerAxis": WrappedOptimizer(PerAxis, real_only=True),
    "MasterWeights": WrappedOptimizer(MasterWeights, mixed_state=True, real_only=True),
    "Containers": WrappedOptimizer(Containers, mixed_state=True, real_only=True),
    # It is only stepped. No clause requires that it can be resumed.
    "LBFGS": WrappedOptimizer(optim.LBFGS, base_options={"max_iter": 3}, real_only=True),
}
