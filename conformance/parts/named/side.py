"""One optimizer with parameters of its own: the implementation's, or the plain one that it is compared with."""

import contextlib
import copy
import functools
import pickle
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler

from conformance import _torch_private
from conformance.clauses.subject import Subject, masked
from conformance.clauses.transcript import Scope, call
from conformance.compare import expect
from conformance.errors import Interruption, interrupt

from . import custom_optimizers, helpers
from .cases import Program
from .optimizers import WRAPPED
from .source import COPIES, NAMED_PARAMETERS_FORMS, group_list_source, group_source, options_source, parameter_source

# What the lines of a transcript can refer to.
_GLOBALS = {
    **vars(custom_optimizers),
    **vars(helpers),
    "torch": torch,
    "nn": nn,
    "optim": optim,
    "lr_scheduler": lr_scheduler,
    "copy": copy,
    "pickle": pickle,
    "partial": functools.partial,
    "MappingProxyType": types.MappingProxyType,
    "suppress": contextlib.suppress,
    "TorchNamedOptimizer": _torch_private.NamedOptimizer,
    "Interruption": Interruption,
    "interrupt": interrupt,
    "snapshot": expect.snapshot,
    "masked": masked,
}


class GroupSpec(NamedTuple):
    """A parameter group as it is passed to the optimizer."""

    names: list[str]
    options: dict[str, Any]


class OptimizerSide(Scope):
    """Runs lines of source on the variables `params` (by name, without aliases) and `optimizer`.

    Args:
        named_optimizer: The implementation's class, or None for the plain side.
        ranks: Shard over only so many ranks. 0 means all.
    """

    def __init__(self, subject: Subject, case: Program, named_optimizer: Any = None, ranks: int = 0) -> None:
        self.case = case
        self.wrapped = WRAPPED[case.optimizer]
        self.aliases = {param.alias: param.name for param in case.params if param.alias is not None}
        self.reversed = False  # whether it is given parameters and names in reverse order
        self.group_specs: list[GroupSpec] = []
        self._ranks = ranks
        data = helpers.SeededData(subject, case.seed, self.wrapped.sparse, case.scale)
        variables = {
            **_GLOBALS,
            "randn": data.randn,
            "set_gradients": data.set_gradients,
            "perturb_optimizer_state": data.perturb_optimizer_state,
            "Closure": functools.partial(helpers.Closure, data.set_gradients),
            "device": subject.device,
            "NamedOptimizer": named_optimizer,
            "log": [],  # of the step hooks
        }
        super().__init__(variables, shown=named_optimizer is not None)

    @property
    def params(self) -> dict[str, Tensor]:
        return self["params"]

    @property
    def optimizer(self) -> Any:
        return self["optimizer"]

    @property
    def wrapped_class_source(self) -> str:
        cls = self.wrapped.cls
        if issubclass(cls, custom_optimizers.CustomOptimizer):
            return cls.__name__
        return f"optim.{cls.__name__}"

    def first_name(self, name: str) -> str:
        """The key in `params` for a name that may be an alias."""
        return self.aliases.get(name, name)

    def first_names(self, names: Iterable[str]) -> set[str]:
        return set(map(self.first_name, names))

    def create_params(self, frozen: set[str]) -> None:
        entries = [f"{param.name!r}: {parameter_source(param, param.name in frozen)}" for param in self.case.params]
        if self.reversed:
            entries.reverse()
        if len(entries) < 3:
            self.run("params = {" + ", ".join(entries) + "}")
        else:
            self.run("params = {\n    " + ",\n    ".join(entries) + ",\n}")
        if self.case.flat:
            self.run("params = slices_of_one_buffer(params)")
        if self.case.layout and self._ranks:
            self.run(f"params = fully_sharded(params, {self.case.layout!r}, {self._ranks})")
        elif self.case.layout:
            self.run(f"params = fully_sharded(params, {self.case.layout!r})")

    def build_plain(self, groups: list[GroupSpec], options: dict[str, Any]) -> None:
        params = group_list_source(groups) or "params.values()"
        self.run(f"optimizer = {call(self.wrapped_class_source, params, **options_source(options))}")

    def build_named(self, groups: list[GroupSpec], options: dict[str, Any]) -> None:
        if not groups:
            self.run(f"optimizer = {self.constructor_source('', options)}")
            return
        sources = []
        for names, group_options in groups:
            if self.case.listed_twice:
                names = names + [name for name in names if name in self.aliases.values()]
            sources.append(group_source(names, group_options, self.case.form))
        listed = ", ".join(sources)
        if self.case.in_generator:
            self.run(f"groups = iter([{listed}])")
        elif self.case.in_tuple:
            self.run(f"groups = ({listed},)")
        else:
            self.run(f"groups = [{listed}]")
        self.run(f"optimizer = {self.constructor_source('groups', options)}")

    def copy_if_asked(self) -> None:
        if self.case.copied:
            self.run(f"params, optimizer = {COPIES[self.case.copied].format('(params, optimizer)')}")

    def constructor_source(self, groups: str, options: dict[str, Any]) -> str:
        """The call of `NamedOptimizer`, in the style that the case asks for. `groups` is source, and may be empty."""
        named = self._named_parameters_source()
        cls = self.wrapped_class_source
        keywords = options_source(options)
        build = functools.partial(call, "NamedOptimizer")
        match self.case.passing:
            case "factory":
                extra = "'keyword'"
                return build(named, "factory", groups or "None", "None", cls, "'positional'", extra=extra, **keywords)
            case "partial":
                return build(named, call("partial", cls, **keywords), groups)
            case "args" if "lr" in keywords:
                lr = keywords.pop("lr")
                return build(named, cls, groups or "None", "None", lr, **keywords)
            case "keywords":
                return build(named_parameters=named, optimizer_class=cls, param_groups=groups or "None", **keywords)
            case "module":
                return build(named, cls, groups, module="nn.ParameterDict(params)", **keywords)
        return build(named, cls, groups, **keywords)

    def _named_parameters_source(self) -> str:
        aliases = ", ".join(f"{alias!r}: params[{name!r}]" for alias, name in self.aliases.items())
        if not aliases:
            mapping = "params"
        elif self.reversed:
            mapping = f"{{{aliases}, **params}}"
        else:
            mapping = f"{{**params, {aliases}}}"
        return NAMED_PARAMETERS_FORMS[self.case.given].format(mapping)

    def state_by_name(self) -> dict[str, Any]:
        """`optimizer.state`, without its empty entries."""
        state = self.optimizer.state
        return {name: dict(state[param]) for name, param in self.params.items() if state.get(param)}

    def groups_by_name(self) -> list[dict[str, Any]]:
        """`optimizer.param_groups`, with sorted names in place of the parameters."""
        name_of = {param: name for name, param in self.params.items()}
        groups = []
        for group in self.optimizer.param_groups:
            names = {name_of.get(param, "<a foreign tensor>") for param in group["params"]}
            groups.append({**group, "params": sorted(names)})
        return groups
