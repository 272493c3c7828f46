"""Arguments that must be refused, and extreme ones that must not."""

from dataclasses import dataclass
from typing import Any

from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.errors import Inapplicable

from ..cases import TAKE_SPARSE, Op, Trajectory
from ..options import extreme_values, refused_by_torch
from ..side import FunctionalSide

MISCOUNTS = {
    "fewer": "gradients[:-1]",
    "more": "[*gradients, torch.ones_like(params[0])]",
    "none": "[]",
    "more-none": "[*gradients, None]",
}


@dataclass(frozen=True)
class Miscount(Op):
    """`step` must refuse too few or too many gradients."""

    owner = "functional.invalid"
    how: str = owned("functional.invalid", "more", by_value=True)

    def possible(self, case: Trajectory) -> bool:
        return bool(case.listed()) or self.how.startswith("more")

    def run(self, side: FunctionalSide) -> None:
        side.run(f"gradients = [torch.ones_like(params[at]) for at in {side.case.listed()}]")
        what = f"a wrong number of gradients ({self.how})"
        side.expect_refusal(f"optimizer.step({MISCOUNTS[self.how]})", what, ValueError)


@dataclass(frozen=True)
class BuildEmpty(Op):
    """An empty list of parameters must be refused, unless `_allow_empty_param_list` is set."""

    owner = "functional.invalid"

    def run(self, side: FunctionalSide) -> None:
        options = side.case.keywords()
        for flag in ({}, {"_allow_empty_param_list": False}):
            source = side.plain_constructor_source("[]", options | flag)
            side.expect_refusal(source, "no parameters without the flag", ValueError)
        source = side.plain_constructor_source("[]", options | {"_allow_empty_param_list": True})
        side.run(f"empty = {source}")
        side.expect_refusal("empty.step([torch.ones_like(params[0])])", "gradients for no parameters", ValueError)


@dataclass(frozen=True)
class RefuseSparse(Op):
    """`step` and `step_param` must refuse a sparse gradient. Each gets a new optimizer, which a refusal may break."""

    owner = "functional.sparse"
    at: int = index()
    stepped: bool = owned("functional.sparse", False)  # a dense step comes first

    def possible(self, case: Trajectory) -> bool:
        return case.algorithm not in TAKE_SPARSE

    def run(self, side: FunctionalSide) -> None:
        at = self.at % 2
        options = side.case.keywords()
        options.pop("foreach", None)
        options.pop("fused", None)
        side.run("tables = [nn.Parameter(torch.ones(5, 2, device=device)) for _ in range(2)]")
        side.run("gradients = [torch.ones_like(table) for table in tables]")
        side.run(f"gradients[{at}] = gradients[{at}].to_sparse(1)")
        for method, arguments in (("step", "gradients"), ("step_param", f"tables[{at}], gradients[{at}]")):
            side.run(f"another = {side.plain_constructor_source('tables', options)}")
            if self.stepped:
                side.run("another.step([torch.ones_like(table) for table in tables])")
            if hasattr(side["another"], method):
                side.expect_refusal(f"another.{method}({arguments})", f"a sparse gradient for {method}", RuntimeError)


@dataclass(frozen=True)
class BuildInvalid(Op):
    """The constructor must refuse `options`, as `torch.optim` does. They replace some of the case's own."""

    owner = "functional.validation"
    options: dict[str, Any] = owned("functional.validation", {"lr": -0.5}, by_value=True)

    def run(self, side: FunctionalSide) -> None:
        options = side.case.keywords() | self.options
        torch_error = refused_by_torch(side.case.algorithm, options)
        if torch_error is None:
            raise Inapplicable("torch.optim accepts these options")
        errors = []
        if torch_error is not ValueError:  # that is always allowed, and naming it would rule out an `assert`
            errors.append(torch_error)
        what = f"{side.case.algorithm} with {self.options}"
        side.expect_refusal(side.constructor_source("params", options), what, *errors)
        source = side.plain_constructor_source("[]", options | {"_allow_empty_param_list": True})
        side.expect_refusal(source, f"{what} and no parameters", *errors)
        if "lr" in options:  # only `lr` goes by position: the later ones belong to functional.positional
            lr = options.pop("lr")
            source = side.plain_constructor_source(f"params, {lr!r}", options)
            side.expect_refusal(source, f"{what}, by position,", *errors)


@dataclass(frozen=True)
class BuildValid(Op):
    """The constructor must take each extreme value of `option` that `torch.optim` takes.

    No step follows, because training diverges at most of them.
    """

    owner = "functional.validation"
    option: str = owned("functional.validation", "lr", by_value=True)

    def run(self, side: FunctionalSide) -> None:
        for value in extreme_values(side.case.algorithm, self.option):
            options = side.case.keywords() | {self.option: value}
            if not refused_by_torch(side.case.algorithm, options):
                side.run(side.plain_constructor_source("params", options), "torch.optim takes this")
