"""Every private name of torch that the reference relies on."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only as tree_map_only

_HOOK_KINDS = ("step", "state_dict", "load_state_dict")


def create_hook_tables(optimizer: torch.optim.Optimizer) -> None:
    """Give the inherited `register_*_hook` methods somewhere to write."""
    for kind in _HOOK_KINDS:
        for moment in ("pre", "post"):
            setattr(optimizer, f"_optimizer_{kind}_{moment}_hooks", OrderedDict())


def hooks(optimizer: torch.optim.Optimizer, kind: str) -> Iterable[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks", {}).values())


def ddp_ignore_list(module: nn.Module) -> Iterable[str]:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def set_ddp_ignore_list(module: nn.Module, names: list[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = names  # type: ignore[assignment]


def put_parameter(module: nn.Module, name: str, value: torch.Tensor) -> None:
    """Like `setattr`, which however takes no tensor that is part of a graph."""
    module._parameters[name] = value  # type: ignore[assignment]


def buffer_tables(module: nn.Module) -> tuple[dict[str, torch.Tensor | None], set[str]]:
    """A module's own buffers, also those that are None, and the names of those that `state_dict()` leaves out."""
    return module._buffers, module._non_persistent_buffers_set


def inner_schedulers(scheduler: Any) -> Iterable[Any]:
    """Those that a `SequentialLR` or a `ChainedScheduler` is made of."""
    return getattr(scheduler, "_schedulers", ())


def inner_scheduler_states(state: dict[str, Any]) -> list[Any]:
    return state.get("_schedulers", [])


def waited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a collective that may still be under way."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.wait()
    return tensor


def remove_reducer_hooks(ddp: DistributedDataParallel) -> None:
    """At once, and not whenever the garbage collector finds it."""
    ddp._remove_autograd_hooks()
