"""Handing every rank the first rank's tensors."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def local(tensor):
    """Tensor-parallel parameters stay DTensors; only this rank's piece travels."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def broadcast(tensors, group):
    # Through .data, so that a graph which saved a buffer does not see it as modified.
    targets = [local(tensor).data for tensor in tensors if local(tensor).numel()]
    if not targets:
        return
    # As bytes, so that one message carries every dtype unchanged.
    chunks = [t.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for t in targets]
    message = torch.cat([chunk.to(targets[0].device) for chunk in chunks])
    dist.broadcast(message, group=group, group_src=0)
    for target, chunk in zip(targets, message.split([len(chunk) for chunk in chunks]), strict=True):
        target.copy_(chunk.clone().view(target.dtype).view(target.shape))
