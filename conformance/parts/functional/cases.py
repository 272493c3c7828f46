"""A functional case: an algorithm, its options, parameters and operations. Each feature names its owner."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from conformance.clauses.case import Case, Operation, fixed, possible
from conformance.clauses.ownership import owned

if TYPE_CHECKING:
    from .judge import Run

ALGORITHMS = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop")
WITH_STEP_PARAM = ALGORITHMS[:3]
TAKE_SPARSE = ("SGD", "Adagrad")
# PyTorch's functional forms of these keep `step` on the CPU, where a card's fused kernel cannot read it.
FUSE_ONLY_ON_CPU = ("Adam", "AdamW", "Adagrad")
# steady keeps its sign, gaps has some zeros, nan and inf strike one element once, late is zero until the last two steps
DENSE = ("random", "steady", "alternating", "fading", "gaps", "zeros", "nan", "inf", "late")
# Some rows; each of them twice; single elements; dense at every other step.
SPARSE = ("sparse", "repeated", "elements", "sometimes")
_STEP, _COMPLEX, _ISOLATION = "functional.step", "functional.complex", "functional.isolation"


def step_param_owner(case: "Trajectory", _: object = None) -> str:
    return "functional.step-param" if case.algorithm in WITH_STEP_PARAM else "functional.step-param.all"


def _tensor_lr_owner(case: "Trajectory", _: object) -> str:
    """PyTorch's functional Rprop raises at one that has a dimension, so there it is not core."""
    return "functional.validation" if case.algorithm == "Rprop" and case.lr_shape else _STEP


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...] = owned(_STEP, (4,))
    dtype: str = owned(lambda _, weight: _COMPLEX if "complex" in weight.dtype else _STEP, "float32", by_value=True)
    gradients: str = owned(
        lambda _, weight: "functional.sparse" if weight.gradients in SPARSE else _STEP, "random", True
    )
    transposed: bool = owned(_STEP, False)
    from_zero: bool = owned(_STEP, False)  # so that the weight's own round-off hides nothing of the first updates
    plain_tensor: bool = owned(_STEP, False)  # no nn.Parameter, and requires no grad
    # The gradient is passed as a view (strided, transposed, conjugate), or as part of a graph.
    view: str = owned(lambda _, weight: _COMPLEX if weight.view == "conjugate" else _STEP, "", by_value=True)
    unlisted: bool = owned(step_param_owner, False)  # not among `params`, and so left to `step_param`
    masked: bool = owned(_STEP, False)  # its first entry is -inf


class Op(Operation):
    """Its state is the case itself, since what is possible does not change."""

    def run(self, run: "Run") -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Trajectory(Case):
    algorithm: str = fixed("SGD")
    lr: float | None = owned(lambda case, _: _STEP if case.lr is not None else "functional.defaults", 0.1, True)
    lr_shape: tuple[int, ...] | None = owned(_tensor_lr_owner, None, by_value=True)  # it is a tensor
    options: dict[str, Any] = owned(_STEP, {})
    weights: list[Weight] = field(default_factory=lambda: [Weight(), Weight()])
    scale: float = owned(_STEP, 1.0)  # of the gradients
    flat: bool = owned(_STEP, False)  # the parameters are slices of one buffer
    in_tuples: bool = owned(_STEP, False)  # parameters and gradients are passed in
    # .grad holds "decoys", or the "own" gradients that are passed; or those are "reused" by the caller afterwards.
    beside: str = owned(_ISOLATION, "", by_value=True)
    looked_up: bool = owned(
        lambda case, _: "functional.lookup" if case.algorithm in WITH_STEP_PARAM else "functional.step-param.all", False
    )
    positional: bool = owned("functional.positional", False)
    in_ddp: str = owned("functional.in-ddp", "")  # with "one-bucket" or "many-buckets"
    ops: list[Op] = field(default_factory=list)
    # The option `fused` where it is not core. Digests are made from the repr, and those on the CPU do not know of it.
    fused_on_card: bool = owned("functional.validation", False, in_repr=False)

    def suits(self, device_type: str) -> bool:
        if device_type == "cpu":
            return not self.fused_on_card
        return not (self.algorithm in FUSE_ONLY_ON_CPU and self.options.get("fused"))

    def keywords(self) -> dict[str, Any]:
        keywords = dict(self.options) if self.lr is None else {"lr": self.lr, **self.options}
        if self.fused_on_card:
            keywords["fused"] = True
        return keywords

    def listed(self) -> list[int]:
        return [at for at, weight in enumerate(self.weights) if not weight.unlisted and not self.looked_up]

    def start(self) -> Self:
        return self

    def effective(self) -> Self:
        # What a decay makes of an infinity depends on the order of a correct rule's operations.
        decays = self.options.get("weight_decay", self.algorithm == "AdamW")
        return replace(
            self,
            weights=[replace(one, masked=False) if decays and one.masked else one for one in self.weights],
            ops=possible(self.ops, self) if self.weights else [],
            lr_shape=self.lr_shape if self.lr is not None else None,
        )


class RegistryOp(Operation):
    def run(self, registry: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Registry(Case):
    """Operations on two new keys of a `kind`, and on the stock one of `algorithm`."""

    kind: str = fixed("class")
    algorithm: str = fixed("SGD")
    ops: list[RegistryOp] = field(default_factory=list)
