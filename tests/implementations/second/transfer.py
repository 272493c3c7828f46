"""Copying values out of live optimizer state, and back into it."""

from copy import deepcopy

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map


def snapshot(value, device=None):
    """A copy that later steps leave alone. ShardedTensors are shared, since they are too large to hold twice."""

    def copy(leaf):
        if isinstance(leaf, ShardedTensor):
            return leaf
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().clone()
            return leaf if device is None else leaf.to(device)
        return deepcopy(leaf)

    return tree_map(copy, value, is_leaf=lambda node: isinstance(node, torch.Size))


def stage(live, saved, where, device, writes):
    """Check `saved` against `live` and change neither.

    Returns what should take the place of `live`, once each (target, source) appended to `writes` has been copied.
    """
    if isinstance(live, torch.Tensor):
        for target, source in _local_pairs(live, saved, where):
            if target.shape != source.shape:
                raise ValueError(f"{where}: saved as {tuple(source.shape)}, but is {tuple(target.shape)} here")
            if source.layout != target.layout:  # SGD's momentum is as sparse as its first gradient was.
                source = source.to_sparse(target.sparse_dim()) if target.is_sparse else source.to_dense()
            # Converting now leaves nothing that can fail between the first write and the last.
            writes.append((target, source.detach().to(target.device, target.dtype, copy=True)))
        return live
    if isinstance(live, dict) and isinstance(saved, dict) and live.keys() == saved.keys():
        return type(saved)({key: stage(live[key], saved[key], f"{where}/{key}", device, writes) for key in saved})
    if type(live) in (list, tuple) and type(saved) is type(live) and len(saved) == len(live):
        return type(live)(stage(item, saved[i], f"{where}/{i}", device, writes) for i, item in enumerate(live))
    return snapshot(saved, device)


def _kind(value):
    return next((kind for kind in (ShardedTensor, DTensor, torch.Tensor) if isinstance(value, kind)), type(value))


def _local_pairs(live, saved, where):
    if _kind(live) is not _kind(saved):
        raise TypeError(f"{where}: saved as {_kind(saved).__name__}, but is {_kind(live).__name__} here")
    if isinstance(live, ShardedTensor):
        ours, theirs = _shards(live), _shards(saved)
        if [box for box, _ in ours] != [box for box, _ in theirs] or live.size() != saved.size():
            raise ValueError(f"{where}: the saved shards are not the ones that this rank holds")
        return [(target, source) for (_, target), (_, source) in zip(ours, theirs, strict=True)]
    if isinstance(live, DTensor):
        if live.shape != saved.shape or live.placements != saved.placements:
            raise ValueError(f"{where}: saved with another shape or other placements")
        return [(live.to_local(), saved.to_local())]
    return [(live, saved)]


def _shards(tensor):
    boxed = [
        ((tuple(s.metadata.shard_offsets), tuple(s.metadata.shard_sizes)), s.tensor) for s in tensor.local_shards()
    ]
    return sorted(boxed, key=lambda pair: pair[0])
