"""Translation between the model's own names and the flat shards of `FullyShardedDataParallel`. Both are collective."""

import contextlib
import dataclasses
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from .names import Names, parameters_of


def manages(module: nn.Module | None) -> TypeGuard[FullyShardedDataParallel]:
    return isinstance(module, FullyShardedDataParallel)


def save(module: FullyShardedDataParallel, optimizer: Optimizer) -> dict[str, Any]:
    with _without_offloading_on_the_cpu(module):
        checkpoint = FullyShardedDataParallel.optim_state_dict(module, optimizer)
    for group in checkpoint.get("param_groups", ()):  # with rank0_only, the other ranks get an empty dict
        group["params"] = sorted(group["params"])
    return checkpoint


def _without_offloading_on_the_cpu(module: FullyShardedDataParallel) -> contextlib.AbstractContextManager[Any]:
    """FSDP relies on the move to the CPU to copy its one gathering buffer. Without a move, all state would share it."""
    if module.compute_device != torch.device("cpu"):
        return contextlib.nullcontext()
    settings = FullyShardedDataParallel.get_state_dict_type(module)
    config = dataclasses.replace(settings.optim_state_dict_config, offload_to_cpu=False)
    return FullyShardedDataParallel.state_dict_type(
        module, settings.state_dict_type, settings.state_dict_config, config
    )


def localise(module: nn.Module, optimizer: Optimizer, names: Names, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """This rank's part of the checkpoint, under the names that the optimizer was given."""
    numbered = FullyShardedDataParallel.optim_state_dict_to_load(module, optimizer, checkpoint)
    name_of = [names.first[parameter] for parameter in parameters_of(optimizer)]
    states = {name_of[number]: state for number, state in numbered["state"].items()}
    groups = []
    for group in numbered["param_groups"]:
        members = [name_of[number] for number in group["params"]]
        groups.append({**group, "params": members})
    return {"state": states, "param_groups": groups}
