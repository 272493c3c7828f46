"""Copying, comparing and overwriting one entry of optimizer state, whatever kind of tensor it is."""

import copy

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor


def duplicate(value):
    if isinstance(value, torch.Tensor) and not isinstance(value, ShardedTensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: duplicate(item) for key, item in value.items()}
    return copy.deepcopy(value)


def layout(tensor):
    """What two tensors must have in common for one to stand in for the other on this rank."""
    if isinstance(tensor, ShardedTensor):
        boxes = [(s.metadata.shard_offsets, s.metadata.shard_sizes) for s in ordered_shards(tensor)]
        return "sharded", tuple(tensor.size()), boxes
    if isinstance(tensor, DTensor):
        return "distributed", tuple(tensor.shape), tensor.placements, tuple(tensor.to_local().shape)
    return "whole", tuple(tensor.shape)


def ordered_shards(tensor):
    return sorted(tensor.local_shards(), key=lambda shard: shard.metadata.shard_offsets)


def pieces(tensor):
    if isinstance(tensor, ShardedTensor):
        return [shard.tensor for shard in ordered_shards(tensor)]
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor]


def check_fit(label, live, saved):
    if not isinstance(live, torch.Tensor):
        return
    if not isinstance(saved, torch.Tensor):
        raise TypeError(f"{label} is a tensor here and a {type(saved).__name__} in the checkpoint")
    if layout(live) != layout(saved):
        raise ValueError(f"{label} is {layout(live)} here and {layout(saved)} in the checkpoint")


@torch.no_grad()
def overwrite(state, key, saved):
    live = state.get(key)
    if isinstance(live, torch.Tensor):
        for target, source in zip(pieces(live), pieces(saved), strict=True):
            target.copy_(source)
    else:
        state[key] = duplicate(saved)
