"""Refuses a checkpoint that would load without an error, and still not give the run that was saved."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_private
from ..named import NamedOptimizer
from ..named.loading import SCHEDULER_OPTIONS
from ..named.names import Group, parameters_of
from ..named.optimizer import internals

_SAME_RECIPE = "use the same recipe"


def class_names(optimizer: NamedOptimizer, scheduler: Any) -> list[str]:
    wrapped, _ = internals(optimizer)
    names = [type(wrapped).__name__]
    waiting = [] if scheduler is None else [scheduler]
    while waiting:
        one = waiting.pop(0)
        names.append(type(one).__name__)
        waiting += _torch_private.inner_schedulers(one)
    return names


def require_same(saved: Collection[str], live: Collection[str]) -> None:
    if list(saved) != list(live):
        raise ValueError(f"it has {list(saved)}, and this trainer {list(live)}: {_SAME_RECIPE}")


def require_weights_fit(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """`load_state_dict` checks names and shapes. It would round another dtype, and keep the last of two tied values."""
    first_names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not isinstance(saved.get(name), Tensor):
            continue
        if saved[name].dtype != parameter.dtype:
            raise ValueError(f"{name!r} is {saved[name].dtype} in it, and {parameter.dtype} here: cast the model first")
        first = first_names.setdefault(parameter, name)
        if first != name and not _same_values(saved[first], saved[name]):
            raise ValueError(f"{first!r} and {name!r} differ in it, and are tied here: use the same model")


def paired_groups(optimizer: NamedOptimizer, saved: Sequence[Group], in_order: bool) -> list[tuple[Group, Group]]:
    """Each saved group with the live one of the same parameters. A scheduler's lists need them `in_order`."""
    _, names = internals(optimizer)
    waiting = [(names.identity(names.of(group)), group) for group in optimizer.param_groups]
    if len(saved) != len(waiting):
        raise ValueError(f"it has {len(saved)} parameter groups, and this trainer {len(waiting)}: {_SAME_RECIPE}")
    pairs: list[tuple[Group, Group]] = []
    for group in saved:
        identities = [identity for identity, _ in waiting]
        identity = names.identity(group["params"])
        which = f"group {len(pairs)}, which starts {group['params'][:3]},"
        if identity not in identities or len(identity) != len(group["params"]):
            raise ValueError(f"its {which} has other parameters than any group here: {_SAME_RECIPE}")
        if in_order and identity != identities[0]:
            raise ValueError(
                f"its {which} comes later here, and a scheduler keeps its rates by position: "
                "list the groups in the saved order"
            )
        _, live = waiting.pop(identities.index(identity))
        pairs.append((group, live))
    return pairs


def require_options_fit(saved: Group, live: Group, defaults: Collection[str], has_same_class: bool) -> None:
    """An optimizer may add to its groups as it runs. Without its class, only their keys show which one it was."""
    different = set(defaults) - saved.keys()
    if not has_same_class:
        different |= (saved.keys() ^ live.keys()) - SCHEDULER_OPTIONS
    if different:
        raise ValueError(f"only one side has the optimizer's options {sorted(different)}: {_SAME_RECIPE}")


def require_state_has_parameters(optimizer: NamedOptimizer, saved: Mapping[str, Any]) -> None:
    trained = set(map(id, parameters_of(optimizer)))
    for name in saved:
        if id(optimizer.named_parameters.get(name)) not in trained:
            raise ValueError(f"there is optimizer state for {name!r}, which is in no group: put it in one")


def require_scheduler_fits(saved: Any, live: Any) -> None:
    """For a file that names no classes. A scheduler takes any other's state as further attributes."""
    if not isinstance(saved, dict) or not isinstance(live, dict):
        return
    lacking = [key for key in live if key not in saved and not str(key).startswith("_")]
    saved_inner, live_inner = _torch_private.inner_scheduler_states(saved), _torch_private.inner_scheduler_states(live)
    if lacking or len(saved_inner) != len(live_inner):
        raise ValueError(f"its scheduler has {list(saved)}, and this one {list(live)}: {_SAME_RECIPE}")
    for pair in zip(saved_inner, live_inner, strict=True):
        require_scheduler_fits(*pair)


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
