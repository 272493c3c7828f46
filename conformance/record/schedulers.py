"""Looks at the rates that each scheduler will give, long after the run has ended."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .hooks import Hooks
from .live import LiveObjects

STEPS_AHEAD = 10_000


class _GroupsOnly:
    """Takes an optimizer's place in the copy of a scheduler."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.defaults = dict(optimizer.defaults)
        self.param_groups: list[Any] = [copy.deepcopy(group | {"params": []}) for group in optimizer.param_groups]

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Some schedulers step their optimizer."""

    zero_grad = step


class SchedulerProbe:
    """A scheduler is any object beside the optimizer that holds it, holds no model, and has a `step()`."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._schedulers: list[Any] = []
        self._watched_classes: set[type] = set()
        self._left_out: set[int] = set()  # those that were given an argument
        self._copies: list[tuple[Any, Any, list[_GroupsOnly]]] = []  # the original, its copy, and the copy's groups

    def discover(self, live: LiveObjects) -> None:
        for candidate in live.steppers:
            if any(candidate is known for known in self._schedulers) or not _is_scheduler(candidate):
                continue
            self._schedulers.append(candidate)
            if type(candidate) not in self._watched_classes:
                self._watched_classes.add(type(candidate))
                self._hooks.wrap(type(candidate), "step", self._step)

    def _step(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if any(argument is not None for argument in (*args, *kwargs.values())):
            self._left_out.add(id(scheduler))
        return original(scheduler, *args, **kwargs)

    def take_copies(self, live: LiveObjects) -> None:
        """The last copies are the ones that `future_rates` steps."""
        inner: set[int] = set()
        for scheduler in self._schedulers:
            for value in vars(scheduler).values():
                inner.update(map(id, value if isinstance(value, list | tuple) else [value]))
        self._copies = []
        for scheduler in self._schedulers:
            if id(scheduler) in inner:
                continue
            stand_ins = {id(optimizer): _GroupsOnly(optimizer) for optimizer in _optimizers_of(scheduler)}
            memo: dict[int, Any] = {id(module): module for module in live.modules} | stand_ins
            try:
                self._copies.append((scheduler, copy.deepcopy(scheduler, memo), list(stand_ins.values())))
            except Exception:  # it holds a file or a lock, and is then judged by the rates of the run alone
                continue

    def future_rates(self) -> list[tuple[str, list[Any]]]:
        """For each scheduler its class, and the rates of all groups after each further step until it raises."""
        found = []
        for original, scheduler, optimizers in self._copies:
            if id(original) not in self._left_out:
                found.append((type(scheduler).__name__, _rates_ahead(scheduler, optimizers)))
        return sorted(found)


def _optimizers_of(candidate: Any) -> list[Optimizer]:
    return [value for value in getattr(candidate, "__dict__", {}).values() if isinstance(value, Optimizer)]


def _is_scheduler(candidate: Any) -> bool:
    if not _optimizers_of(candidate) or any(isinstance(value, nn.Module) for value in vars(candidate).values()):
        return False
    if any(isinstance(value, Tensor) and value.requires_grad for value in vars(candidate).values()):
        return False
    try:
        inspect.signature(candidate.step).bind()
    except (TypeError, ValueError):
        return False
    return True


def _rates_ahead(scheduler: Any, optimizers: list[_GroupsOnly]) -> list[Any]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    rates = []
    with warnings.catch_warnings(action="ignore"):
        try:
            for _ in range(STEPS_AHEAD):
                scheduler.step()
                rates.append([float(group["lr"]) for group in groups])
        except Exception:  # as at the end of a cycle
            pass
    return rates
