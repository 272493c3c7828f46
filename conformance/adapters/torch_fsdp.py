"""PyTorch's other `replicate`, from `replicate_with_fsdp`, which runs on the machinery of `fully_shard`."""

import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from .._torch_private import replicate_with_fsdp
from ._fsdp import allow_unused_parameters


def replicate(module: nn.Module, ignored_modules: Iterable[nn.Module] | None = None, **kwargs: Any) -> Any:
    """An option of DDP's that has no counterpart is passed on, for the library to refuse."""
    unused = kwargs.pop("find_unused_parameters", False)
    if kwargs.get("device_id") is None:
        kwargs.pop("device_id", None)
    group: Any = kwargs.pop("process_group", None) or dist.group.WORLD
    if (mesh := kwargs.pop("device_mesh", None)) is None:
        mesh = DeviceMesh.from_group(group, next(module.parameters()).device.type, mesh_dim_names=("replicate",))
    ignored = {param for child in ignored_modules or () for param in child.parameters()}
    replicated = replicate_with_fsdp(module, mesh=mesh, ignored_params=ignored, **kwargs)
    if unused:
        allow_unused_parameters(replicated)
    if hasattr(replicated, "reset_iter_state"):
        replicated.register_forward_hook(_reset_after_exception, always_call=True)
    return replicated


def _reset_after_exception(module: Any, args: Any, output: Any) -> None:
    """FSDP asks for this call from whoever goes on after a forward that raised."""
    if output is None and sys.exception() is not None:
        module.reset_iter_state()


def observe(replicated: Any, model: nn.Module) -> dict[str, tuple[Tensor, Tensor | None]]:
    """From a forward until its backward, the model shows stand-ins for the parameters that an optimizer holds."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {name: (param, param.grad) for name, param in model.named_parameters()}
