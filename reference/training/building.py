"""Builds the optimizer and the scheduler that a recipe describes."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..arguments import copy_options
from ..named import NamedOptimizer
from .recipe import Recipe


def make_optimizer(model: nn.Module, recipe: Recipe) -> NamedOptimizer:
    """It gets copies of the options, since a scheduler changes a tensor rate in place."""
    named = dict(model.named_parameters(remove_duplicate=False))
    groups = None
    if recipe.groups is not None:
        groups = [_with_tensors(group, named) for group in recipe.groups]
    optimizer = NamedOptimizer(named, recipe.optimizer, groups, **copy_options(dict(recipe.options)))
    for group in optimizer.param_groups:
        if isinstance(group.get("lr"), Tensor):  # groups that shared one would all get the last group's rate
            group["lr"] = copy_options(group["lr"])
    return optimizer


def make_scheduler(optimizer: NamedOptimizer, recipe: Recipe) -> Any:
    if recipe.scheduler is None:
        return None
    scheduler = recipe.scheduler(optimizer)
    if not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"the recipe's scheduler returned {scheduler!r}: return a scheduler, which has step()")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("the recipe's scheduler steers another optimizer: build a new one on the one that it is given")
    return scheduler


def steps_by_itself(scheduler: Any) -> bool:
    """False for one that needs a metric, which only the caller has."""
    if scheduler is None:
        return False
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return False
    return True


def _with_tensors(group: Mapping[str, Any], named: Mapping[str, Tensor]) -> dict[str, Any]:
    parameters = []
    for name in group["params"]:
        if name not in named:
            raise ValueError(f"a group lists {name!r}, and the model has no such parameter: use named_parameters()")
        parameters.append(named[name])
    return {**copy_options(dict(group)), "params": parameters}
