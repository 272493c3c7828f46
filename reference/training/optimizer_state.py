"""Gives the optimizer the very entries that a checkpoint has, for `load_state_dict` to write into.

`init_state()` would not do: its trial step takes dense gradients, passes frozen parameters by, and misses what an
optimizer creates only in a later step.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ..named import NamedOptimizer
from ..named.names import Group


def make_room(
    optimizer: NamedOptimizer, saved: Mapping[str, Any], pairs: Iterable[tuple[Group, Group]], was_on_cpu: bool
) -> None:
    """`pairs` are the saved groups with the live ones. A parameter that had never been stepped ends with no state."""
    earlier = dict(optimizer.state)
    optimizer.state.clear()
    for saved_group, live_group in pairs:
        _match_options(saved_group, live_group)
        for name in saved_group["params"]:
            if name not in saved:
                continue
            parameter = optimizer.named_parameters[name]
            state = dict(saved[name])
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if was_on_cpu and _belongs_on_the_device(key, saved_group):
                    value = value.to(parameter.device)
                state[key] = _target(earlier.get(parameter, {}).get(key), value)
            optimizer.state[parameter] = state


def _match_options(saved: Group, live: Group) -> None:
    for key in live.keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        live.setdefault(key, value)


def _belongs_on_the_device(key: str, group: Group) -> bool:
    """A run on the CPU does not show where its tensors belong. `torch.optim` keeps only the count on the host."""
    return key != "step" or bool(group.get("fused") or group.get("capturable"))


def _target(live: Any, saved: Tensor) -> Tensor:
    """The live tensor if it fits, since the optimizer may hold it elsewhere too."""
    if not isinstance(live, Tensor) or live.is_sparse or saved.is_sparse:
        return saved
    if live.shape == saved.shape and live.dtype == saved.dtype:
        return live
    return saved
