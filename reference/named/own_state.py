"""Refuses to save an optimizer that is seen to keep more than its `state` and its `param_groups`."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from .. import _torch_private


def refuse_state_of_its_own(optimizer: Optimizer) -> None:
    _refuse_additions(optimizer)
    for name, inner in vars(optimizer).items():
        if isinstance(inner, Optimizer) and inner.state is not optimizer.state and any(inner.state.values()):
            raise ValueError(
                f"{type(optimizer).__name__}.{name} is an optimizer with state of its own, which a named checkpoint "
                "would lose: let both share one `state`"
            )


def _refuse_additions(optimizer: Optimizer) -> None:
    is_inherited = getattr(optimizer.state_dict, "__func__", None) is Optimizer.state_dict
    if is_inherited and not _torch_private.hooks(optimizer, "state_dict_post"):
        return
    own = optimizer.state_dict()
    added: set[Any] = set(own) - {"state", "param_groups"}
    added |= _keys(own.get("state", {}).values()) - _keys(optimizer.state.values())
    added |= _keys(own.get("param_groups", ())) - _keys(optimizer.param_groups)
    if added:
        raise ValueError(
            f"{type(optimizer).__name__}.state_dict() adds {sorted(added, key=str)}, which a named checkpoint would "
            "lose: keep that in the optimizer's state or in its param_groups"
        )


def _keys(entries: Iterable[object]) -> set[object]:
    keys: set[object] = set()
    for entry in entries:
        if isinstance(entry, dict):
            keys.update(entry)
    return keys
