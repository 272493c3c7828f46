"""The probe at the optimizers: the gradients that they get, their rates and their state."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from conformance import _torch_private

from . import measuring
from .hooks import Hooks
from .live import LiveObjects
from .names import ParameterNames
from .noise import RoundingNoise
from .records import Options, Update
from .summary import Summaries, Summary

_HOW_IT_COMPUTES = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class Owner(Protocol):
    """The recorder, as this probe sees it."""

    update: Update | None
    noise: RoundingNoise | None

    @property
    def keeps_state(self) -> bool: ...
    def counts_step(self) -> bool: ...
    def optimizer_begins(self) -> None: ...
    def search(self) -> LiveObjects: ...
    def measuring(self) -> Any: ...


class OptimizerProbe:
    """Where one optimizer steps another, the outer one gives the gradients and rates, and both give state."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.names = ParameterNames()
        self.optimizers: list[Optimizer] = []
        self.has_stepped = False  # in this update
        self.is_stepping = False  # not while a closure runs
        self._depth = 0
        self._seen_in_update: set[int] = set()
        self._last_hooks: dict[int, RemovableHandle] = {}  # by optimizer

    def install(self, hooks: Hooks) -> None:
        hooks.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._go_last)))
        hooks.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
        for holder, name in _torch_private.CLIPPING_FUNCTIONS:
            hooks.wrap(holder, name, self._clip)

    def begin_update(self) -> None:
        self.has_stepped = self.is_stepping = False
        self._depth = 0
        self._seen_in_update.clear()

    def parameters(self) -> list[Tensor]:
        """Of all optimizers that have stepped so far."""
        found: dict[Tensor, None] = {}
        for optimizer in self.optimizers:
            found.update(dict.fromkeys(_parameters_of(optimizer)))
        return list(found)

    def summaries(
        self, parameters: Iterable[Tensor], known: Mapping[Tensor, Summary | None] | None = None
    ) -> Summaries:
        """`known` has those that were made already, by the parameter."""
        found = {}
        for parameter in self._named(parameters):
            if measuring.has_values(parameter):
                summary = (known or {}).get(parameter) or measuring.summarise(parameter)
                found.update(dict.fromkeys(self.names.of(parameter), summary))
        return found

    def _named(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        listed = list(parameters)
        if not all(map(self.names.knows, listed)):
            self.names.assign(listed, self._owner.search().roots())
        return listed

    def _clip(self, original: Callable[..., Any], parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        update = self._owner.update
        if update is not None and 0 < float(max_norm) < math.inf:
            with self._owner.measuring():
                for name, summary in self._gradients(self._named(parameters)).items():
                    update.unclipped[name] = summary.scaled(1 / float(max_norm))
        return original(parameters, max_norm, *args, **kwargs)

    def _go_last(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """The optimizer's own hooks run after the global ones, and may still scale or clip the gradients."""
        self._remove_last_hook(optimizer)
        self._last_hooks[id(optimizer)] = optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))

    def _remove_last_hook(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._last_hooks:
            self._last_hooks.pop(id(optimizer)).remove()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            self._record_state(optimizer)
            return None
        # The forward and the backward may be yet to come.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, optimizer, kwargs["closure"], [])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, optimizer, args[1], []), *args[2:]), kwargs
        self._record_step(optimizer)
        return None

    def _run_closure(self, optimizer: Optimizer, closure: Callable[..., Any], calls: list[None], /, *args: Any) -> Any:
        """Of several calls, as in a line search, the first gives the gradients."""
        depth, self.is_stepping = self._depth, False
        loss = closure(*args)
        self._depth = depth  # a script's update may have begun in there
        if not calls:
            self._record_step(optimizer)
        calls.append(None)
        self.is_stepping = True
        return loss

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._remove_last_hook(optimizer)
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self.is_stepping:
            self.is_stepping, self.has_stepped = False, True

    def _record_step(self, optimizer: Optimizer) -> None:
        if not self._owner.counts_step():
            return
        if not self.has_stepped:
            self._owner.optimizer_begins()
        self.is_stepping = True
        update = self._owner.update
        assert update is not None
        if not any(optimizer is known for known in self.optimizers):
            self.optimizers.append(optimizer)
        with self._owner.measuring():
            parameters = self._named(_parameters_of(optimizer))
            self._record_state(optimizer)
            self._record_gradients(optimizer, parameters, update)
            for group in optimizer.param_groups:
                options = _options(group)
                for parameter in group["params"]:
                    for name in self.names.of(parameter):
                        update.rates.setdefault(name, options)

    def _record_gradients(self, optimizer: Optimizer, parameters: list[Tensor], update: Update) -> None:
        """A fused optimizer is handed the loss scale, and divides by it in its kernel."""
        scale = getattr(optimizer, "grad_scale", None)
        for name, summary in self._gradients(parameters).items():
            if isinstance(scale, Tensor):
                summary = summary.scaled(1 / scale.item())
            update.gradients.setdefault(name, summary)
        if self._owner.noise is not None:
            self._owner.noise.on_optimizer_input(parameters)

    def _gradients(self, parameters: list[Tensor]) -> Summaries:
        found = {}
        for parameter in parameters:
            if parameter.grad is None or not measuring.has_values(parameter.grad):
                continue
            if self._owner.noise is not None:
                self._owner.noise.on_gradient(parameter)
            found.update(dict.fromkeys(self.names.of(parameter), measuring.summarise(parameter.grad)))
        return found

    def _record_state(self, optimizer: Optimizer) -> None:
        update = self._owner.update
        if update is None or not self._owner.keeps_state or id(optimizer) in self._seen_in_update:
            return
        self._seen_in_update.add(id(optimizer))
        with self._owner.measuring():
            parameters = self._named(_parameters_of(optimizer))
            update.before.update(
                self.summaries(one for one in parameters if self.names.of(one)[0] not in update.before)
            )
            for key, state in list(optimizer.state.items()):
                owner = self.names.of(key)[0] if isinstance(key, Tensor) and self.names.knows(key) else "the optimizer"
                for path, value in _leaves("", state):
                    update.state.setdefault(f"{path or key} of {owner}", measuring.summarise(value))


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """A load may turn a count into a tensor, so single numbers all get one type."""
    if isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex():
        yield path, measuring.local(value).double()
    elif isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, numbers.Real):
        yield path, torch.tensor(float(value), dtype=torch.float64)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(key, str | int):
                yield from _leaves(f"{path}.{key}".removeprefix("."), item)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _leaves(f"{path}[{position}]", item)


def _options(group: Mapping[str, Any]) -> Options:
    options: Options = {}
    for key, value in group.items():
        if key in _HOW_IT_COMPUTES:
            continue
        entries = {str(key): value}
        if isinstance(value, list | tuple):
            entries = {f"{key}[{position}]": item for position, item in enumerate(value)}
        for name, item in entries.items():
            if isinstance(item, numbers.Real) or (isinstance(item, Tensor) and item.numel() == 1):
                options[name] = float(item)
    return options
