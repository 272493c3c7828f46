"""A functional case: an algorithm, its options, parameters and operations.

A field that is declared `owned` names the clause that is blamed if a case fails because of that field.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.clauses.case import Case, Operation, fixed, possible
from conformance.clauses.ownership import owned

ALGORITHMS = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop")
WITH_STEP_PARAM = ("SGD", "Adam", "AdamW")
TAKE_SPARSE = ("SGD", "Adagrad")
# PyTorch's functional forms of these keep `step` on the CPU, where an accelerator's fused kernel cannot read it.
FUSE_ONLY_ON_CPU = ("Adam", "AdamW", "Adagrad")
# Kinds of gradients. "steady" keeps its sign, "gaps" has some zeros, "nan" and "inf" are in one element at one step,
# and "late" is zero until the last two steps.
DENSE = ("random", "steady", "alternating", "fading", "gaps", "zeros", "nan", "inf", "late")
# In this order: some rows; each of those rows twice; single elements; dense at every other step.
SPARSE = ("sparse", "repeated", "elements", "sometimes")
_STEP, _COMPLEX, _ISOLATION = "functional.step", "functional.complex", "functional.isolation"


def step_param_owner(case: "Trajectory", _: object = None) -> str:
    if case.algorithm in WITH_STEP_PARAM:
        return "functional.step-param"
    return "functional.step-param.all"


def lookup_owner(case: "Trajectory", _: object = None) -> str:
    """`as_functional_optim` builds an optimizer without parameters, which is of use only with `step_param`."""
    if case.algorithm in WITH_STEP_PARAM:
        return "functional.lookup"
    return "functional.step-param.all"


def tensor_lr_owner(case: "Trajectory", _: object = None) -> str:
    """PyTorch's functional Rprop raises at an `lr` with a dimension, so that is not core."""
    if case.algorithm == "Rprop" and case.lr_shape:
        return "functional.validation"
    return _STEP


def _lr_owner(case: "Trajectory", _: object) -> str:
    return "functional.defaults" if case.lr is None else _STEP


def _dtype_owner(_: object, weight: "Weight") -> str:
    return _COMPLEX if "complex" in weight.dtype else _STEP


def _gradients_owner(_: object, weight: "Weight") -> str:
    return "functional.sparse" if weight.gradients in SPARSE else _STEP


def _view_owner(_: object, weight: "Weight") -> str:
    return _COMPLEX if weight.view == "conjugate" else _STEP


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...] = owned(_STEP, (4,))
    dtype: str = owned(_dtype_owner, "float32", by_value=True)
    gradients: str = owned(_gradients_owner, "random", by_value=True)
    transposed: bool = owned(_STEP, False)
    from_zero: bool = owned(_STEP, False)  # so that the weight's own round-off hides nothing of the first updates
    plain_tensor: bool = owned(_STEP, False)  # a Tensor that requires no grad, not an nn.Parameter
    # The gradient is passed as a view (strided, transposed, conjugate), or as part of a graph.
    view: str = owned(_view_owner, "", by_value=True)
    unlisted: bool = owned(step_param_owner, False)  # not among `params`, and so left to `step_param`
    masked: bool = owned(_STEP, False)  # its first entry is -inf


@dataclass
class StepPlan:
    """What the operations of a case do to the weights, so that `torch.optim` can do the same. Steps count from 0."""

    absent: list[set[int]] = field(default_factory=list)  # for each step, the weights without a gradient
    weights_halved_before: list[int] = field(default_factory=list)
    lr_halved_before: list[int] = field(default_factory=list)

    @property
    def next_step(self) -> int:
        return len(self.absent)


class Op(Operation):
    """An operation of a `Trajectory`. The state that `possible` gets is the case itself: no operation changes it."""

    def add_to_plan(self, plan: StepPlan, case: "Trajectory") -> None:
        """Only for an operation that has an effect on the weights."""

    def run(self, side: Any) -> None:
        """Make the calls on a `FunctionalSide`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Trajectory(Case):
    """A training run of one functional optimizer."""

    algorithm: str = fixed("SGD")
    lr: float | None = owned(_lr_owner, 0.1, by_value=True)  # None: the default
    lr_shape: tuple[int, ...] | None = owned(tensor_lr_owner, None, by_value=True)  # if not None, `lr` is a tensor
    options: dict[str, Any] = owned(_STEP, {})
    weights: list[Weight] = field(default_factory=lambda: [Weight(), Weight()])
    scale: float = owned(_STEP, 1.0)  # of the gradients
    flat: bool = owned(_STEP, False)  # the parameters are slices of one buffer
    in_tuples: bool = owned(_STEP, False)  # parameters and gradients are passed as tuples
    # .grad holds "decoys", or the "own" gradients that are passed; or those are "reused" by the caller afterwards.
    beside: str = owned(_ISOLATION, "", by_value=True)
    looked_up: bool = owned(lookup_owner, False)  # it is built by `as_functional_optim`
    positional: bool = owned("functional.positional", False)
    in_ddp: str = owned("functional.in-ddp", "")  # with "one-bucket" or "many-buckets"
    ops: list[Op] = field(default_factory=list)
    # `fused=True` for FUSE_ONLY_ON_CPU on an accelerator. It is left out of the repr, from which digests are made.
    fused_on_card: bool = owned("functional.validation", False, in_repr=False)

    def suits(self, device_type: str) -> bool:
        if device_type == "cpu":
            return not self.fused_on_card
        return not (self.algorithm in FUSE_ONLY_ON_CPU and self.options.get("fused"))

    def keywords(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if self.lr is not None:
            keywords["lr"] = self.lr
        keywords.update(self.options)
        if self.fused_on_card:
            keywords["fused"] = True
        return keywords

    def listed(self) -> list[int]:
        """The indices of the weights that are passed to the constructor."""
        if self.looked_up:
            return []
        return [at for at, weight in enumerate(self.weights) if not weight.unlisted]

    def wrap_indices(self, indices: list[int]) -> set[int]:
        return {at % len(self.weights) for at in indices}

    def step_plan(self) -> StepPlan:
        plan = StepPlan()
        for op in self.ops:
            op.add_to_plan(plan, self)
        return plan

    def start(self) -> Self:
        return self

    def effective(self) -> Self:
        changes: dict[str, Any] = {"ops": []}
        if self.weights:
            changes["ops"] = possible(self.ops, self)
        # Correct implementations differ in what weight decay makes of -inf, by the order of their arithmetic.
        if self.options.get("weight_decay", self.algorithm == "AdamW"):
            changes["weights"] = [replace(weight, masked=False) for weight in self.weights]
        if self.lr is None:
            changes["lr_shape"] = None
        return replace(self, **changes)


class RegistryOp(Operation):
    def run(self, side: Any) -> None:
        """Make the calls on a `RegistrySide`, and check their results."""
        raise NotImplementedError


@dataclass(frozen=True)
class Registry(Case):
    """Operations on two new keys of a `kind`, and on the stock one of `algorithm`."""

    kind: str = fixed("class")
    algorithm: str = fixed("SGD")
    ops: list[RegistryOp] = field(default_factory=list)
