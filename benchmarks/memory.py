"""Peak tensor memory, counted in bytes allocated. Resident size would mostly show what malloc keeps."""

import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _torch_private

Result = TypeVar("Result")


def with_peak(function: Callable[[], Result], device: str) -> tuple[Result, int]:
    """What `function` returns, and the most bytes that it held at once beyond those held before."""
    gc.collect()  # earlier garbage, if freed on the way, would hide as much
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    if device != "cpu" or dist.is_initialized():
        # The profiler misses other devices, and what gloo's threads free, which at random adds a model to the peak.
        with _Storages() as storages:
            return function(), storages.peak
    with (
        torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile,
        _torch_private.operators_unrecorded(),  # a large load runs a million of them
    ):
        result = function()
    return result, max(itertools.accumulate(_torch_private.allocations(profile), initial=0))


class _Storages(_torch_private.TorchDispatchMode):
    """Counts the storages that operators return for as long as they live. A kernel's scratch space goes unseen."""

    def __init__(self) -> None:
        super().__init__()
        self.live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages_in((args, kwargs))
        for storage in _storages_in(result):
            if storage in self.live or storage not in given:  # a view, or a write in place, takes no memory
                self.live[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def _storages_in(value: Any) -> set[torch.UntypedStorage]:
    storages = set()
    for leaf in _torch_private.tree_leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            storages.add(leaf.untyped_storage())
    return storages
