"""FairScale's `ShardedDataParallel`, which reduces each gradient to the one rank that owns the parameter.

It runs without buckets. With them, gradients are wrong once `.grad` has been set to `None`, and as every check does
that, the one fault would hide all other answers. `replicate(module, reduce_buffer_size=2**23)` brings them back.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._optional import installed_by

with installed_by("pip install '.[fairscale]'"):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS


class _Replicated(ShardedDataParallel):
    """Turns `set_requires_gradient_sync` into `no_sync`, which has to span a forward and its backward."""

    def __init__(self, module: nn.Module, process_group: Any, /, **options: Any) -> None:
        optimizer = OSS(list(module.parameters()), group=process_group, lr=0.0)  # only for its choice of owners
        super().__init__(module, optimizer, process_group, **options)
        self.group, self.wants_sync, self.reduced, self.unsynced = process_group, True, True, ExitStack()
        for owner, groups in enumerate(optimizer.partition_parameters()):
            for param in groups[0]["params"]:
                param.fairscale_owner = (self, owner)  # `observe` may be given only a parent of this module

    def set_requires_gradient_sync(self, wanted: bool) -> None:
        self.wants_sync = wanted

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.unsynced.close()
        if not self.wants_sync:
            self.unsynced.enter_context(self.no_sync())
        if torch.is_grad_enabled():
            self.reduced = self.wants_sync
        return super().forward(*args, **kwargs)


def replicate(module: nn.Module, ignored_modules: Iterable[nn.Module] | None = None, **kwargs: Any) -> Any:
    """An option of DDP's that has no counterpart is passed on, for the library to refuse."""
    if ignored := list(ignored_modules or ()):
        kwargs["ignored_modules"] = ignored
    if kwargs.get("device_id") is None:
        kwargs.pop("device_id", None)
    if "init_sync" in kwargs:
        kwargs["sync_models_at_startup"] = kwargs.pop("init_sync")
    if "forward_sync_buffers" in kwargs:
        kwargs["broadcast_buffers"] = kwargs.pop("forward_sync_buffers")
    group, mesh = kwargs.pop("process_group", None), kwargs.pop("device_mesh", None)
    return _Replicated(module, group if mesh is None else mesh.get_group(), **{"reduce_buffer_size": 0, **kwargs})


def observe(replicated: Any, model: nn.Module) -> dict[str, tuple[Tensor, Tensor | None]]:
    """A gradient that was reduced is fetched from its owner."""
    return {name: (param, _gradient(param)) for name, param in model.named_parameters()}


def _gradient(param: Tensor) -> Tensor | None:
    wrapper, owner = getattr(param, "fairscale_owner", (None, None))
    if wrapper is None or not wrapper.reduced:
        return param.grad
    sent = [None if param.grad is None else param.grad.cpu()]
    dist.broadcast_object_list(sent, group=wrapper.group, group_src=owner)
    return None if sent[0] is None else sent[0].to(param.device)
