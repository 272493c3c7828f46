"""What the trainer refuses because it would train wrongly, or not at all, and nothing else would say so."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..arguments import refuse_used_generator
from ..named import NamedOptimizer
from ..named.names import parameters_of
from ..named.optimizer import internals
from .recipe import Recipe

_SMALLEST_LOSS_SCALE = 2.0**-24  # float16 has no smaller number


def require_materialised(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is lazy and has no shape yet: run one forward before make_trainer")


def require_same_parameters(model: nn.Module, optimizer: NamedOptimizer) -> None:
    now = dict(model.named_parameters(remove_duplicate=False))
    before = optimizer.named_parameters
    for name in itertools.chain(now, before):
        if now.get(name) is not before.get(name):
            raise RuntimeError(
                f"the parameter {name!r} was added, removed or replaced after make_trainer, and the optimizer does not "
                "know: build a new trainer for the changed model"
            )


def require_trainable(optimizer: NamedOptimizer) -> None:
    if not torch.is_grad_enabled():
        raise RuntimeError("gradients are disabled: call step outside no_grad() and inference_mode()")
    if not any(parameter.requires_grad for parameter in parameters_of(optimizer)):
        raise RuntimeError("every parameter in the groups is frozen, or they are empty: unfreeze or list one")


def require_gradient(trained: list[torch.Tensor], recipe: Recipe) -> None:
    if not trained and not recipe.unused:
        raise RuntimeError(
            "no parameter in the groups got a gradient, so the step would train nothing: "
            "list one that the loss uses, or set unused=True if such a step is meant"
        )


def require_usable_scale(scale: float) -> None:
    if scale < _SMALLEST_LOSS_SCALE:
        raise RuntimeError(
            f"the loss scale has fallen to {scale:g}, and the gradients are still not finite, so every update is "
            "skipped: look for inf or NaN in the loss, or use bfloat16"
        )


def micro_batches(batches: Iterable[Any], recipe: Recipe) -> list[Any]:
    if isinstance(batches, str | Mapping):
        raise TypeError(f"batches is a {type(batches).__name__}: pass a list of micro-batches, even of one")
    refuse_used_generator("batches", batches)
    if isinstance(batches, Iterator):
        batches = itertools.islice(batches, recipe.micro_batches + 1)  # it may have no end
    listed = list(batches)
    if len(listed) != recipe.micro_batches:
        raise ValueError(f"got {len(listed)} micro-batches, and the recipe says {recipe.micro_batches}")
    return listed


def item_counts(batches: list[Any], recipe: Recipe) -> list[float] | None:
    if recipe.count is None:
        return None
    counts = [float(recipe.count(batch)) for batch in batches]
    for count in counts:
        if not 0 <= count < math.inf:
            raise ValueError(f"count returned {count}: return the number of items, which is 0 or more")
    return counts


def model_facts(model: nn.Module) -> list[Any]:
    """What must be the same on all ranks, or the broadcast and the reduction would pair unrelated numbers."""
    facts: list[Any] = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        facts.append((name, tensor.shape, tensor.dtype, "trainable" if tensor.requires_grad else "frozen"))
    return facts


def update_facts(optimizer: NamedOptimizer, recipe: Recipe) -> list[Any]:
    """What must be the same on all ranks, or equal gradients would give different updates."""
    _, names = internals(optimizer)
    facts: list[Any] = [("max_grad_norm", recipe.max_grad_norm), ("precision", recipe.precision)]
    if recipe.count is None:
        facts.append(("no count, and micro_batches", recipe.micro_batches))
    for group in optimizer.param_groups:
        members = [names.by_id[id(parameter)] for parameter in group["params"]]
        if recipe.max_grad_norm is None:  # only the norm depends on their order
            members.sort()
        facts += members
        for key in sorted(group, key=str):
            if _is_numeric(group[key]):
                facts.append((key, group[key]))
    return facts


def _is_numeric(option: Any) -> bool:
    """Not a tensor, since to read one would wait for the device."""
    if isinstance(option, tuple):
        return all(map(_is_numeric, option))
    return isinstance(option, numbers.Number)
