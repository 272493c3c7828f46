"""Plain DDP behind the interface of `replicate`, so that both sides of a case run the same lines."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from conformance import _torch_private


class PlainDDP:
    """It wraps the module at the first forward."""

    def __init__(self, module: nn.Module, ignored_modules: Iterable[nn.Module] = (), **options: Any) -> None:
        self._module = module
        self._ignored = list(ignored_modules)
        self._options = options
        device = options.pop("device_id", None)
        if device is not None and getattr(device, "type", None) != "cpu":
            options["device_ids"] = [device]
        self._ddp: DistributedDataParallel | None = None
        self._hooks: list[tuple[Any, Any]] = []
        self._syncs = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._ddp is None:
            self._ddp = self._wrap()
        if self._syncs:
            return self._ddp(*args, **kwargs)
        with self._ddp.no_sync():
            return self._ddp(*args, **kwargs)

    def _wrap(self) -> DistributedDataParallel:
        sharded = [child for child in self._module.modules() if isinstance(child, FSDPModule)]
        ignored_names = names_under(self._module, self._ignored + sharded)
        _torch_private.set_ignore_list(self._module, [*_torch_private.ignore_list(self._module), *ignored_names])
        with torch.inference_mode(False):
            ddp = DistributedDataParallel(self._module, **self._options)
        for state, hook in self._hooks:
            ddp.register_comm_hook(state, hook)
        return ddp

    def set_requires_gradient_sync(self, wanted: bool) -> None:
        self._syncs = wanted

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        if self._ddp is None:
            self._hooks.append((state, hook))
        else:
            self._ddp.register_comm_hook(state, hook)

    def train(self, mode: bool) -> None:
        self._module.train(mode)


def names_under(model: nn.Module, blocks: Iterable[nn.Module], parameters: int | None = None) -> list[str]:
    """Every name of the buffers under the blocks, and of all their parameters or the first few of each."""
    inside: set[torch.Tensor] = set()
    for block in blocks:
        inside.update(list(block.parameters())[:parameters])
        inside.update(block.buffers())
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return [name for name, tensor in tensors if tensor in inside]
