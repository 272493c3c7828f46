"""What a functional optimizer leaves alone, and what it refuses."""

import math
from typing import Any

import torch

from ...clause import clause
from ...compare import expect
from ...errors import Inapplicable
from ...subject import Subject
from ..cases import ALGORITHMS, WITH_STEP_PARAM, Trajectory
from ..judge import Gradients, Judge
from .stepping import busy, by_position, functional_class


@clause(
    "functional.isolation",
    "core",
    *busy(),
    *busy(*WITH_STEP_PARAM, variant="by-param"),
    *(Trajectory(algorithm=name, options={"maximize": True}) for name in ALGORITHMS),
    Trajectory(options={"momentum": 0.8}),
    Trajectory(options={"momentum": 0.8, "nesterov": True}),
)
def isolation(subject: Subject, case: Trajectory) -> None:
    """Neither reads nor writes `.grad`. Neither changes nor keeps the gradients passed (`foreach` aside). Instances
    share nothing."""
    judge, build = Judge(subject, case), functional_class(subject, case)

    def step(optimizer: Any, params: list[torch.Tensor], gradients: Gradients) -> None:
        if case.variant != "by-param":
            return optimizer.step(gradients)
        for param, gradient in zip(params, gradients, strict=True):
            optimizer.step_param(param, gradient)

    # The implementation is its own yardstick here, so that a wrong update rule does not fail this clause too.
    calm, course = judge.parameters(), []
    optimizer = build(calm, **case.keywords())
    for gradients in judge.gradients:
        step(optimizer, calm, expect.snapshot(gradients))
        course.append(expect.snapshot(calm))
    expect.same(".grad after stepping", [param.grad for param in calm], [None] * len(calm))

    params = judge.parameters()
    optimizer, own = build(params, **case.keywords()), expect.snapshot(judge.gradients[0])
    for param, gradient in zip(params, own, strict=True):
        param.grad = gradient
    step(optimizer, params, [param.grad for param in params])
    expect.same("after .grad itself was passed, .grad", [param.grad for param in params], judge.gradients[0])

    params = judge.parameters()
    optimizer = build(params, **case.keywords())
    rival = build(params, **{**case.keywords(), "lr": 0.77, "maximize": not case.options.get("maximize")})
    decoys = [torch.full_like(param, 9) for param in params]
    for number, gradients in enumerate(judge.gradients, 1):
        before = expect.snapshot(params)
        step(rival, params, expect.snapshot(decoys))
        for param, weight, decoy in zip(params, before, decoys, strict=True):
            param.detach().copy_(weight)
            param.grad = decoy.clone()
        passed = expect.snapshot(gradients)
        step(optimizer, params, passed)
        expect.same(f"step {number}: .grad", [param.grad for param in params], decoys)
        expect.same(f"step {number}: the gradients passed", passed, gradients)
        what = f"step {number}: with .grad set, a second instance, and earlier gradients overwritten, the parameters"
        expect.same(what, params, course[number - 1])
        for gradient in passed:
            gradient.mul_(-3)


@clause(
    "functional.invalid",
    "core",
    *(Trajectory(algorithm=name, variant=v) for name in ALGORITHMS for v in ("fewer", "more", "none", "no-parameters")),
)
def invalid(subject: Subject, case: Trajectory) -> None:
    """Refuses a wrong number of gradients, and no parameters without the flag (`ValueError`)."""
    judge, build = Judge(subject, case), functional_class(subject, case)
    if case.variant == "no-parameters":
        empty = build([], lr=0.1, _allow_empty_param_list=True)
        expect.refusal("gradients for no parameters", lambda: empty.step(judge.gradients[0]))
        expect.refusal(f"{case.algorithm}([])", lambda: build([], lr=0.1))
        return expect.refusal("[] with the flag off", lambda: build([], lr=0.1, _allow_empty_param_list=False))
    optimizer, right = build(judge.parameters(), **case.keywords()), judge.gradients[0]
    wrong = {"fewer": right[:-1], "more": [*right, right[0]], "none": []}[case.variant]
    for _ in range(2):  # before it has state, and after
        expect.refusal(f"{len(wrong)} gradients for {len(right)} parameters", lambda: optimizer.step(wrong))
        optimizer.step(expect.snapshot(right))


def _refused_by_torch(algorithm: str, options: dict[str, Any]) -> type[Exception] | None:
    try:
        getattr(torch.optim, algorithm)([torch.zeros(1)], **options)
    except (ValueError, RuntimeError) as error:
        return type(error)
    except TypeError:
        pass  # it has no such option
    return None


_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value", "alpha", "rho")
_SUSPECT: list[dict[str, Any]] = [
    *({option: value} for option in _NUMBERS for value in (-0.5, -1e-12, math.nan)),
    {"rho": 1.001},
    *({"betas": betas} for bad in (-0.001, 1.0, 1.5, math.nan) for betas in ((bad, 0.9), (0.9, bad))),
    *({"etas": etas} for etas in ((0.0, 1.2), (-0.5, 1.2), (1.0, 1.2), (0.5, 1.0), (0.5, 0.9), (1.2, 0.5))),
    {"nesterov": True},
    {"nesterov": True, "momentum": 0.9, "dampening": 0.1},
    {"nesterov": True, "momentum": 0.9, "dampening": -0.1},
]


@clause(
    "functional.validation",
    "strict",
    *(
        Trajectory(algorithm=name, lr=options.get("lr", 0.1), options={k: v for k, v in options.items() if k != "lr"})
        for name in ALGORITHMS
        for options in _SUSPECT
        if _refused_by_torch(name, options)
    ),
)
def validation(subject: Subject, case: Trajectory) -> None:
    """Refuses the values that `torch.optim` refuses."""
    named = _refused_by_torch(case.algorithm, case.keywords())
    if named is None:
        raise Inapplicable("torch.optim accepts these options")
    build, what = functional_class(subject, case), f"{case.algorithm} with {case.keywords()}"
    expect.refusal(what, lambda: build(Judge(subject, case).parameters(), **case.keywords()), named)
    expect.refusal(
        f"{what} and no parameters", lambda: build([], _allow_empty_param_list=True, **case.keywords()), named
    )
    args, keywords = by_position(case)
    if len(args) <= 2:  # what the later positions mean is for functional.positional to say
        expect.refusal(f"{what}, by position,", lambda: build([torch.zeros(1)], *args, **keywords), named)
