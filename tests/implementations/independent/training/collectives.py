"""All that the ranks say to each other."""

from contextlib import contextmanager

import torch
import torch.distributed as dist


def total(number, device):
    message = torch.tensor(float(number), dtype=torch.float64, device=device)
    dist.all_reduce(message)
    return message.item()


@torch.no_grad()
def spread(tensors, source):
    """Give every rank the source's values, in one message for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        if flat.numel():
            dist.broadcast(flat.view(torch.uint8), source)  # backends carry only some dtypes
        for tensor, piece in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


@contextmanager
def together(action, device):
    """Wait for all ranks, and raise on all if the block raised on any, so that none is left waiting."""
    try:
        yield
    except Exception:
        total(1, device)
        raise
    if total(0, device):
        raise RuntimeError(f"another rank could not {action}; see its error")
