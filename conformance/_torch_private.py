"""Every private name of torch that the suite relies on."""

from collections.abc import Iterable
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.distributed._composable.replicate import replicate as replicate
from torch.distributed._shard import sharded_tensor as sharded_tensor
from torch.distributed._shard import sharding_spec as sharding_spec
from torch.distributed.optim import _NamedOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves as tree_leaves

NamedOptimizer: Any = _NamedOptimizer
ShardedTensor = sharded_tensor.ShardedTensor


def set_ignore_list(module: nn.Module, names: Iterable[str]) -> None:
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, list(names))


def ignore_list(module: nn.Module) -> list[str]:
    return list(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def fuse_optimizer(ddp: DistributedDataParallel, key: type, **options: Any) -> None:
    ddp._register_fused_optim(key, **options)


def dispatch_key(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)


def attention_backwards(key: str) -> list[str]:
    """The operators of flash and memory-efficient attention that have a kernel for this dispatch key."""
    found = []
    for kind in ("flash", "efficient"):
        # Nested tensors reach only the second.
        for operator in (f"aten::_scaled_dot_product_{kind}_attention_backward", f"aten::_{kind}_attention_backward"):
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator, key):
                found.append(operator)
    return found


def forget_compilations() -> None:
    torch._dynamo.reset()


def hold_parameters(module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    """Unlike `register_parameter`, this takes any name."""
    module._parameters.update(parameters)


def replicate_with_fsdp(module: nn.Module, /, **options: Any) -> Any:
    from torch.distributed._composable import replicate_with_fsdp as home

    return home.replicate(module, **options)
