"""The whole value of a tensor that may be spread over the ranks."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

# What FSDP, activation checkpointing and `torch.compile` call the module that they hold.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def whole(tensor: Tensor) -> Tensor:
    """The full value of a DTensor, which all its ranks must ask for together. A plain tensor is returned as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    has_simple_placements = all(type(placement) in (Replicate, Shard) for placement in tensor.placements)
    if dist.get_backend() != "gloo" or not has_simple_placements:
        return tensor.full_tensor()
    # Under gloo, `full_tensor` passes GPU memory to code for the CPU. So the shards are gathered on the CPU.
    value = tensor.to_local().detach().cpu()
    mesh = tensor.device_mesh
    for dim, placement in reversed(list(enumerate(tensor.placements))):
        if isinstance(placement, Shard) and mesh.size(dim) > 1:
            pieces: list[Any] = [None] * mesh.size(dim)
            dist.all_gather_object(pieces, value, group=mesh.get_group(dim))
            value = torch.cat(pieces, placement.dim)
    return value.to(tensor.device)


@torch.no_grad()
def assign(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` a whole value that every rank has."""
    if isinstance(tensor, DTensor):
        value = distribute_tensor(value.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(value)


def unflattened(module: nn.Module, writing: bool) -> AbstractContextManager[Any]:
    """Collective. Within it, `FullyShardedDataParallel` shows whole parameters, to write to or with gradients."""
    if not FullyShardedDataParallel.fsdp_modules(module):
        return nullcontext()
    return FullyShardedDataParallel.summon_full_params(module, writeback=writing, with_grads=not writing)


def by_plain_name(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Under the names that the tensors had before any layer was wrapped."""
    return {plain_name(name): tensor for name, tensor in named}


def plain_name(name: str) -> str:
    """Without what FSDP, activation checkpointing and `torch.compile` put into it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)
