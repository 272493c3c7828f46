"""The whole value of a tensor that may be spread over the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """Collective, for a DTensor."""
    if not isinstance(tensor, DTensor):
        return tensor
    if dist.get_backend() != "gloo" or any(type(one) not in (Replicate, Shard) for one in tensor.placements):
        return tensor.full_tensor()
    # Under gloo, `full_tensor` hands a card's memory to code for the CPU. So the pieces travel by way of the CPU.
    value, mesh = tensor.to_local().detach().cpu(), tensor.device_mesh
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
