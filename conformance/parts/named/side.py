"""One optimizer with parameters of its own: the implementation's, or the plain one that judges it."""

import contextlib
import copy
import functools
import pickle
import types
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler

from conformance import _torch_private
from conformance.clauses.subject import Subject, masked
from conformance.clauses.transcript import Scope, call
from conformance.compare import expect
from conformance.errors import Interruption, interrupt

from . import helpers, optimizers
from .cases import Param, Program
from .optimizers import WRAPPED

Layout = list[tuple[list[str], dict[str, Any]]]

_NAMES = {
    **vars(optimizers),
    **vars(helpers),
    **{"torch": torch, "nn": nn, "optim": optim, "lr_scheduler": lr_scheduler, "copy": copy, "pickle": pickle},
    **{"partial": functools.partial, "MappingProxyType": types.MappingProxyType, "suppress": contextlib.suppress},
    **{"PyTorchs": _torch_private.NamedOptimizer, "Interruption": Interruption, "interrupt": interrupt},
    **{"snapshot": expect.snapshot, "masked": masked},
}
GIVEN = {"": "{}", "read-only": "MappingProxyType({})", "pairs": "list({}.items())", "generator": "iter({}.items())"}
PASSINGS = ("", "factory", "partial", "args", "keywords", "module")
FORMS = {
    "": "[{}]",
    "tuple": "tuple([{}])",
    "generator": "iter([{}])",
    "view": "dict(enumerate([{}])).values()",
    "tensor": "{}",  # where there is just one
}
COPIES = {"deepcopy": "copy.deepcopy({})", "pickle": "pickle.loads(pickle.dumps({}))"}
SCHEDULERS = {
    "step": "lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)",
    "lambda": "lr_scheduler.LambdaLR(optimizer, inverse)",
    "cosine": "lr_scheduler.CosineAnnealingLR(optimizer, T_max=7)",
    "one-cycle": "lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=2000, cycle_momentum=False)",
    "swa": "optim.swa_utils.SWALR(optimizer, swa_lr=0.05)",
    "one-cycle-momentum": "lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=2000)",
    "cyclic-momentum": "lr_scheduler.CyclicLR(optimizer, 0.01, 0.3, step_size_up=3)",
}


class Side(Scope):
    """Its variables are `params`, by their first names, and `optimizer`. `ranks` limits a sharded one to the first."""

    def __init__(self, subject: Subject, case: Program, build: Any = None, ranks: int = 0) -> None:
        self.case, self.wrapped, self._ranks = case, WRAPPED[case.optimizer], ranks
        data = helpers.Data(subject, case.seed, self.wrapped.sparse, case.scale)
        own = {name: getattr(data, name) for name in ("randn", "set_gradients", "step_elsewhere")}
        own |= {"Closure": functools.partial(helpers.Closure, data.set_gradients), "device": subject.device}
        super().__init__({**_NAMES, **own, "NamedOptimizer": build, "log": []}, shown=build is not None)
        self.aliases = {param.alias: param.name for param in case.params if param.alias is not None}
        self.reversed = False  # the order in which it is given parameters and names
        self.layout: Layout = []

    @property
    def params(self) -> dict[str, Tensor]:
        return self["params"]

    @property
    def optimizer(self) -> Any:
        return self["optimizer"]

    @property
    def algorithm(self) -> str:
        build = self.wrapped.build
        return build.__name__ if build.__module__ == optimizers.__name__ else f"optim.{build.__name__}"

    def create_params(self, frozen: set[str]) -> None:
        params = self.case.params[:: -1 if self.reversed else 1]
        entries = [f"{param.name!r}: {_parameter(param, param.name in frozen)}" for param in params]
        source = "{" + ", ".join(entries) + "}" if len(entries) < 3 else "{\n    " + ",\n    ".join(entries) + ",\n}"
        self.run(f"params = {source}")
        if self.case.flat:
            self.run("params = slices_of_one_buffer(params)")
        if self.case.layout:
            self.run(f"params = {call('fully_sharded', 'params', repr(self.case.layout), str(self._ranks or ''))}")

    def build_plain(self, layout: Layout, options: dict[str, Any]) -> None:
        groups = ", ".join(self.group(*group) for group in layout)
        self.run(
            f"optimizer = {call(self.algorithm, f'[{groups}]' if groups else 'params.values()', **keywords(options))}"
        )

    def build_named(self, layout: Layout, options: dict[str, Any]) -> None:
        case = self.case
        if layout:
            twice = list(self.aliases.values()) if case.listed_twice else []
            groups = [self.group([*names, *(n for n in names if n in twice)], own, case.form) for names, own in layout]
            holder = "iter([{}])" if case.in_generator else "({},)" if case.in_tuple else "[{}]"
            self.run(f"groups = {holder.format(', '.join(groups))}")
        self.run(f"optimizer = {self.construction('groups' if layout else '', options)}")

    def copy_if_asked(self) -> None:
        if self.case.copied:
            self.run(f"params, optimizer = {COPIES[self.case.copied].format('(params, optimizer)')}")

    def construction(self, groups: str, options: dict[str, Any]) -> str:
        aliases = ", ".join(f"{alias!r}: params[{name!r}]" for alias, name in self.aliases.items())
        named = "params" if not aliases else f"{{{aliases}, **params}}" if self.reversed else f"{{**params, {aliases}}}"
        named, algorithm, given = GIVEN[self.case.given].format(named), self.algorithm, keywords(options)
        build = functools.partial(call, "NamedOptimizer")
        match self.case.passing:
            case "factory":
                further = (algorithm, "'positional'")
                return build(named, "factory", groups or "None", "None", *further, extra="'keyword'", **given)
            case "partial":
                return build(named, call("partial", algorithm, **given), groups)
            case "args" if "lr" in given:
                return build(named, algorithm, groups or "None", "None", given.pop("lr"), **given)
            case "keywords":
                return build(named_parameters=named, optimizer_class=algorithm, param_groups=groups or "None", **given)
            case "module":
                return build(named, algorithm, groups, module="nn.ParameterDict(params)", **given)
        return build(named, algorithm, groups, **given)

    @staticmethod
    def group(names: list[str], options: dict[str, Any], form: str = "") -> str:
        members = ", ".join(f"params[{name!r}]" for name in names)
        entries = {"params": FORMS["" if form == "tensor" and len(names) != 1 else form].format(members)}
        return "{" + ", ".join(f"{key!r}: {value}" for key, value in (entries | keywords(options)).items()) + "}"

    def state(self) -> dict[str, Any]:
        """`optimizer.state`, by name."""
        state = self.optimizer.state
        return {name: dict(state[param]) for name, param in self.params.items() if state.get(param)}

    def groups(self) -> list[dict[str, Any]]:
        """`optimizer.param_groups`, with sorted names."""
        names = {param: name for name, param in self.params.items()}
        return [
            {**group, "params": sorted({names.get(param, "<a foreign tensor>") for param in group["params"]})}
            for group in self.optimizer.param_groups
        ]


def keywords(options: dict[str, Any]) -> dict[str, str]:
    found = {
        key: f"torch.tensor({value.item()!r})" if isinstance(value, Tensor) else repr(value)
        for key, value in options.items()
    }
    return found | ({"lr": f"torch.tensor({found.pop('tensor_lr')})"} if "tensor_lr" in found else {})


def _parameter(param: Param, frozen: bool) -> str:
    values = call(
        "randn", repr(tuple(param.shape)), repr(param.name), f"torch.{param.dtype}" * (param.dtype != "float32")
    )
    values = f"masked({values})" if param.masked else values
    values += ".mT.contiguous().mT" * (param.transposed and len(param.shape) > 1)
    if param.plain_tensor:
        return values + ".requires_grad_()" * (not frozen)
    return call("nn.Parameter", values, requires_grad="False" * frozen)
