"""The update rules: a functional optimizer follows its `torch.optim` class."""

import inspect
import random
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim.utils import register_functional_optim
from torch.nn.parallel import DistributedDataParallel

from ... import _torch_private
from ...clause import clause
from ...compare import expect
from ...errors import is_worded_assert
from ...feature import REFUSALS
from ...subject import Subject, trusted
from ...training.loop import Loop
from ..cases import ALGORITHMS, TAKE_SPARSE, WITH_STEP_PARAM, Trajectory, Weight
from ..judge import Gradients, Judge

# Every term matters with these, and no two options have the same value.
BUSY: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2},
    "Adam": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2, "amsgrad": True},
    "AdamW": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2, "amsgrad": True},
    "Adamax": {"betas": (0.7, 0.8), "eps": 0.05, "weight_decay": 0.2},
    "Adagrad": {"lr_decay": 0.3, "weight_decay": 0.2, "initial_accumulator_value": 0.4, "eps": 0.05},
    "Adadelta": {"rho": 0.7, "eps": 0.05, "weight_decay": 0.2},
    "RMSprop": {"alpha": 0.7, "eps": 0.05, "weight_decay": 0.2, "momentum": 0.6, "centered": True},
    "Rprop": {"etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)},
}


def busy(*algorithms: str, **fields: Any) -> list[Trajectory]:
    return [Trajectory(algorithm=name, options=BUSY[name], **fields) for name in algorithms or ALGORITHMS]


def functional_class(subject: Subject, case: Trajectory) -> Any:
    return subject.impl.functional_optim_map[getattr(torch.optim, case.algorithm)]


def by_position(case: Trajectory) -> tuple[list[Any], dict[str, Any]]:
    """The options as `torch.optim` takes them by position, and those that it takes only by keyword."""
    keywords = case.keywords()
    _, *parameters = inspect.signature(getattr(torch.optim, case.algorithm)).parameters.values()
    slots = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    last = max((index for index, slot in enumerate(slots) if slot.name in keywords), default=-1)
    args = [keywords.pop(slot.name, slot.default) for slot in slots[: last + 1]]
    return args, keywords


def follow_step(subject: Subject, case: Trajectory) -> None:
    judge = Judge(subject, case)
    params = judge.parameters()
    optimizer = functional_class(subject, case)(params, **case.keywords())
    judge.follow(params, lambda _, gradients: optimizer.step(gradients))


def follow_step_param(subject: Subject, case: Trajectory) -> None:
    """Variants: `listed` (the parameters are passed), `mixed` (every other step is a `step`), or neither."""
    judge = Judge(subject, case)
    params = judge.parameters()
    listed = params if case.variant in ("listed", "mixed") else []
    optimizer = functional_class(subject, case)(listed, _allow_empty_param_list=not listed, **case.keywords())
    order = random.Random(case.seed)

    def step(number: int, gradients: Gradients) -> None:
        if case.variant == "mixed" and number % 2:
            return optimizer.step(gradients)
        for index in order.sample(range(len(params)), len(params)):
            if gradients[index] is not None or case.variant == "with-none":
                optimizer.step_param(params[index], gradients[index])

    judge.follow(params, step)


@clause("functional.step", "core", *(Trajectory(algorithm=name) for name in ALGORITHMS), *busy(steps=8))
def step(subject: Subject, case: Trajectory) -> None:
    """Follows `torch.optim` over many steps, for every option, alone and combined, over its whole valid range."""
    follow_step(subject, case)


@clause("functional.step-param", "core", *busy(*WITH_STEP_PARAM), *busy(*WITH_STEP_PARAM, variant="mixed"))
def step_param(subject: Subject, case: Trajectory) -> None:
    """For SGD, Adam and AdamW, `step_param` follows `torch.optim` too, in any order of parameters."""
    follow_step_param(subject, case)


@clause("functional.step-param.all", "strict", *busy(*ALGORITHMS[3:]))
def step_param_all(subject: Subject, case: Trajectory) -> None:
    """All eight have `step_param`."""
    follow_step_param(subject, case)


_GAPS = [Weight(absent=[1, 3]), Weight(absent=[1, 2]), Weight()]


@clause(
    "functional.none-gradient",
    "strict",
    *busy(weights=_GAPS),
    *busy(*WITH_STEP_PARAM, weights=_GAPS, variant="with-none"),
)
def none_gradient(subject: Subject, case: Trajectory) -> None:
    """A `None` gradient skips that parameter, as in `torch.optim`."""
    by_param = case.variant == "with-none" and hasattr(functional_class(subject, case), "step_param")
    (follow_step_param if by_param else follow_step)(subject, case)


# Sixty steps take Rprop to both of its default bounds.
_TELLING = [Weight(dtype="float64", gradients=kind) for kind in ("random", "steady", "alternating", "fading")]


@clause(
    "functional.defaults", "strict", *(Trajectory(algorithm=a, lr=None, weights=_TELLING, steps=60) for a in ALGORITHMS)
)
def defaults(subject: Subject, case: Trajectory) -> None:
    """Defaults are those of `torch.optim`."""
    follow_step(subject, case)


@clause(
    "functional.positional",
    "strict",
    *busy(),
    *(Trajectory(algorithm=name, options={"foreach": True}) for name in ("RMSprop", "Adamax", "Adadelta", "Adagrad")),
    Trajectory(algorithm="RMSprop", options={"maximize": True}),
    Trajectory(algorithm="SGD", options={"momentum": 0.8, "nesterov": True}),
)
def positional(subject: Subject, case: Trajectory) -> None:
    """Positional arguments mean what they do in `torch.optim`."""
    args, keywords = by_position(case)
    judge = Judge(subject, case)
    params = judge.parameters()
    optimizer = functional_class(subject, case)(params, *args, **keywords)
    judge.follow(params, lambda _, gradients: optimizer.step(gradients))


@clause(
    "functional.complex",
    "strict",
    *busy(weights=[Weight(dtype="complex64"), Weight()]),
    Trajectory(weights=[Weight(dtype="complex64", view="conjugate")]),
)
def complex_parameters(subject: Subject, case: Trajectory) -> None:
    """Complex parameters follow `torch.optim`."""
    by_param = case.variant == "listed" and hasattr(functional_class(subject, case), "step_param")
    follow = partial(follow_step_param if by_param else follow_step, subject, case)
    if all(weight.view != "conjugate" for weight in case.weights):
        return follow()
    try:
        follow()
    except Exception as error:  # most of torch.optim raises at a conjugate view too
        if not isinstance(error, (RuntimeError, *REFUSALS)) and not is_worded_assert(error):
            raise


@clause(
    "functional.sparse",
    "core",
    *(Trajectory(algorithm=name, weights=[Weight((5, 2), gradients="repeated"), Weight()]) for name in ALGORITHMS),
    Trajectory(options={"momentum": 0.8}, weights=[Weight(), Weight((5, 2), gradients="sparse")]),
)
def sparse(subject: Subject, case: Trajectory) -> None:
    """SGD and Adagrad take sparse gradients. The others refuse (`RuntimeError`)."""
    if case.algorithm in TAKE_SPARSE:
        return (follow_step_param if case.variant == "listed" else follow_step)(subject, case)
    judge = Judge(subject, case)
    params, gradients, what = judge.parameters(), judge.gradients[0], f"a sparse gradient for {case.algorithm}"
    build = partial(functional_class(subject, case), params, **case.keywords())  # a refusal may spoil an instance
    for param, gradient in zip(params, gradients, strict=True):
        if gradient is not None and gradient.is_sparse:
            expect.refusal(what, partial(build().step, gradients), RuntimeError)
            if hasattr(optimizer := build(), "step_param"):
                expect.refusal(f"{what}'s step_param", partial(optimizer.step_param, param, gradient), RuntimeError)


class _Linear(nn.Module):
    """Its gradients are its inputs, so the judge knows their mean."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, gradients: list[Tensor]) -> Tensor:
        return sum((param * gradient).sum() for param, gradient in zip(self.params, gradients, strict=True))  # type: ignore[return-value]


@clause("functional.in-ddp", "core", *busy(*WITH_STEP_PARAM), on_ranks=True)
def in_ddp(subject: Subject, case: Trajectory) -> None:
    """SGD, Adam and AdamW, run inside DDP's backward as its fused optimizer, train as DDP plus `torch.optim` does."""
    judge = Judge(subject, case)
    inputs = [[g * (subject.rank + 1) for g in row if g is not None] for row in judge.gradients]

    def wrapped() -> DistributedDataParallel:
        small = {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True} if case.variant == "many-buckets" else {}
        return DistributedDataParallel(_Linear(judge.parameters()), **small)  # type: ignore[arg-type]

    def backward(ddp: DistributedDataParallel, step: int) -> Gradients:
        Loop(ddp, lambda number: ddp(inputs[number - 1])).step(step)
        return expect.snapshot([param.grad for param in ddp.parameters()])

    with trusted():
        plain, fused = wrapped(), wrapped()
        judge.gradients = [backward(plain, step) for step in range(1, case.steps + 1)]
    key = type("Certified", (), {})  # DDP looks the class up in PyTorch's own registry
    register_functional_optim(key, functional_class(subject, case))
    _torch_private.fuse_optimizer(fused, key, **case.keywords())
    judge.follow(list(fused.parameters()), lambda step, _: backward(fused, step))
