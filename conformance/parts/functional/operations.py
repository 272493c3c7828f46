"""What is done with a functional optimizer."""

import inspect
import math
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from conformance.clauses.case import count, index
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within
from conformance.compare import expect
from conformance.errors import Inapplicable

from .cases import TAKE_SPARSE, WITH_STEP_PARAM, Op, Trajectory, step_param_owner

if TYPE_CHECKING:
    from .judge import Run

MISCOUNTS = {
    "fewer": "gradients[:-1]",
    "more": "[*gradients, torch.ones_like(params[0])]",
    "none": "[]",
    "more-none": "[*gradients, None]",
}
_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value", "alpha", "rho")
_SUSPECT: list[dict[str, Any]] = [
    *({option: value} for option in _NUMBERS for value in (-0.5, -1e-12, math.nan)),
    {"rho": 1.001},
    *({"betas": betas} for bad in (-0.001, 1.0, 1.5, math.nan) for betas in ((bad, 0.9), (0.9, bad))),
    *({"etas": etas} for etas in ((0.0, 1.2), (-0.5, 1.2), (1.0, 1.2), (0.5, 1.0), (0.5, 0.9), (1.2, 0.5))),
    {"nesterov": True, "momentum": 0.0},
    {"nesterov": True, "momentum": 0.9, "dampening": 0.1},
    {"nesterov": True, "momentum": 0.9, "dampening": -0.1},
    {"foreach": True, "fused": True},
]
# Beside the bounds that a check of an option is likely to have, and far from them.
_EXTREMES = (0, 1e-30, 1 - 1e-9, 1, 1 + 1e-9, 1e6)


@dataclass(frozen=True)
class Steps(Op):
    """The weights in `none` get None for a gradient. For those in `omit`, `step_param` is not called."""

    times: int = count(1)
    by_param: bool = owned(step_param_owner, False)
    omit: list[int] = owned(step_param_owner, [])
    none: list[int] = owned("functional.none-gradient", [])

    def possible(self, case: Trajectory) -> bool:
        return self.by_param or not self.omit

    def absent(self, case: Trajectory) -> set[int]:
        return {at % len(case.weights) for at in (*self.omit, *self.none)}

    def run(self, run: "Run") -> None:
        case = run.case
        listed = [] if self.by_param else case.listed()
        omitted = {at % len(case.weights) for at in self.omit}
        alone = [at for at in range(len(case.weights)) if at not in (*listed, *omitted)]
        given = "gradients" if len(listed) == len(case.weights) else f"[gradients[at] for at in {listed}]"
        lines = [f"optimizer.step({given})"] * bool(listed)
        lines += [f"optimizer.step_param(params[{at}], gradients[{at}])" for at in run.order.sample(alone, len(alone))]
        absent = f", absent={sorted(self.absent(case))}" * bool(self.absent(case))
        run.side.run(within(f"for gradients in steps({self.times}{absent})", *lines or ["pass"]))


@dataclass(frozen=True)
class Edit(Op):
    """The weights are changed from outside, as by a load or a constraint."""

    owner = "functional.step"
    replaces: bool = owned("functional.step", False)  # their memory

    def run(self, run: "Run") -> None:
        run.side.run(
            f"for param in params: {'param.data = param.data * 0.5' if self.replaces else 'param.data.mul_(0.5)'}"
        )


@dataclass(frozen=True)
class HalveRate(Op):
    """In place, which is how a scheduler changes a tensor `lr`."""

    owner = "functional.step"

    def possible(self, case: Trajectory) -> bool:
        return case.lr_shape is not None and case.lr is not None

    def run(self, run: "Run") -> None:
        run.side.run("lr.mul_(0.5)")
        run.lr /= 2


@dataclass(frozen=True)
class Rival(Op):
    """A second instance steps the same parameters, which are then put back."""

    owner = "functional.isolation"

    def run(self, run: "Run") -> None:
        options = {**run.case.keywords(), "lr": 0.77, "maximize": not run.case.options.get("maximize")}
        run.side.run(
            "weights = [param.detach().clone() for param in params]\n"
            f"rival = {run.construction('params', options, plainly=True)}\n"
            "rival.step([torch.full_like(param, 9) for param in params])\n"
            "for param, weight in zip(params, weights): param.detach().copy_(weight)"
        )


@dataclass(frozen=True)
class Newcomers(Op):
    """Equal parameters are made, stepped and dropped in turn. Each may get the `id` and the memory of the last."""

    owner = "functional.step-param"

    def possible(self, case: Trajectory) -> bool:
        return case.algorithm in WITH_STEP_PARAM

    def run(self, run: "Run") -> None:
        steps = "for size in (1, -2): optimizer.step_param(newcomer, torch.full_like(newcomer, size))"
        body = ("newcomer = nn.Parameter(torch.ones(2, device=device))", steps, "ends.append(newcomer.tolist())")
        run.side.run("ends = []\n" + within("for _ in range(4)", *body, "del newcomer"))
        expect.same("ends", run.side["ends"], run.side["ends"][:1] * 4)


@dataclass(frozen=True)
class Miscount(Op):
    owner = "functional.invalid"
    how: str = owned("functional.invalid", "more", by_value=True)

    def possible(self, case: Trajectory) -> bool:
        return bool(case.listed()) or self.how.startswith("more")

    def run(self, run: "Run") -> None:
        run.side.run(f"gradients = [torch.ones_like(params[at]) for at in {run.case.listed()}]")
        run.refusal(f"optimizer.step({MISCOUNTS[self.how]})", f"a wrong number of gradients ({self.how})", ValueError)


@dataclass(frozen=True)
class BuildEmpty(Op):
    owner = "functional.invalid"

    def run(self, run: "Run") -> None:
        for flag in ({}, {"_allow_empty_param_list": False}):
            source = run.construction("[]", run.case.keywords() | flag, plainly=True)
            run.refusal(source, "no parameters without the flag", ValueError)
        run.side.run(
            f"empty = {run.construction('[]', run.case.keywords() | {'_allow_empty_param_list': True}, plainly=True)}"
        )
        run.refusal("empty.step([torch.ones_like(params[0])])", "gradients for no parameters", ValueError)


@dataclass(frozen=True)
class RefuseSparse(Op):
    """On instances of its own, which a refusal may spoil."""

    owner = "functional.sparse"
    at: int = index()
    stepped: bool = owned("functional.sparse", False)  # a dense step came first

    def possible(self, case: Trajectory) -> bool:
        return case.algorithm not in TAKE_SPARSE

    def run(self, run: "Run") -> None:
        side, at = run.side, self.at % 2
        side.run("tables = [nn.Parameter(torch.ones(5, 2, device=device)) for _ in range(2)]")
        side.run(
            f"gradients = [torch.ones_like(table) for table in tables]\ngradients[{at}] = gradients[{at}].to_sparse(1)"
        )
        for method, arguments in (("step", "gradients"), ("step_param", f"tables[{at}], gradients[{at}]")):
            options = {key: value for key, value in run.case.keywords().items() if key not in ("foreach", "fused")}
            side.run(f"another = {run.construction('tables', options, plainly=True)}")
            if self.stepped:
                side.run("another.step([torch.ones_like(table) for table in tables])")
            if hasattr(side["another"], method):
                run.refusal(f"another.{method}({arguments})", f"a sparse gradient for {method}", RuntimeError)


@dataclass(frozen=True)
class BuildInvalid(Op):
    """`options` replace some of the case's own."""

    owner = "functional.validation"
    options: dict[str, Any] = owned("functional.validation", {"lr": -0.5}, by_value=True)

    def run(self, run: "Run") -> None:
        options = run.case.keywords() | self.options
        if not (named := refused_by_torch(run.case.algorithm, options)):
            raise Inapplicable("torch.optim accepts these options")
        what, types = f"{run.case.algorithm} with {self.options}", [named] * (named is not ValueError)
        run.refusal(run.construction("params", options), what, *types)
        empty = run.construction("[]", options | {"_allow_empty_param_list": True}, plainly=True)
        run.refusal(empty, f"{what} and no parameters", *types)
        if "lr" in options:  # what the later positions mean is for functional.positional to say
            rest = {key: value for key, value in options.items() if key != "lr"}
            run.refusal(
                run.construction(f"params, {options['lr']!r}", rest, plainly=True), f"{what}, by position,", *types
            )


@dataclass(frozen=True)
class BuildValid(Op):
    """Each value in turn is given to one option. Nothing is stepped, since at most of them a run diverges."""

    owner = "functional.validation"
    option: str = owned("functional.validation", "lr", by_value=True)

    def run(self, run: "Run") -> None:
        for value in _extremes(run.case.algorithm, self.option):
            options = run.case.keywords() | {self.option: value}
            if not refused_by_torch(run.case.algorithm, options):
                run.side.run(run.construction("params", options, plainly=True), "torch.optim takes this")


def _extremes(algorithm: str, option: str) -> list[Any]:
    """A pair stays in ascending order, because it may be a range."""
    default = numeric_defaults(algorithm).get(option)
    if not isinstance(default, tuple):
        return list(_EXTREMES)
    return [tuple(sorted((float(value), kept))) for value in _EXTREMES for kept in default]


@cache
def numeric_defaults(algorithm: str) -> dict[str, Any]:
    """Without `lr`."""
    parameters = inspect.signature(getattr(torch.optim, algorithm)).parameters.values()
    return {
        one.name: one.default for one in parameters if type(one.default) in (int, float, tuple) and one.name != "lr"
    }


def refused_by_torch(algorithm: str, options: dict[str, Any]) -> type[Exception] | None:
    try:
        getattr(torch.optim, algorithm)([torch.zeros(1)], **options)
    except (ValueError, RuntimeError) as error:
        return type(error)
    except TypeError:
        pass  # it has no such option
    return None


def invalid_options(algorithm: str) -> list[dict[str, Any]]:
    return [options for options in _SUSPECT if refused_by_torch(algorithm, options)]
