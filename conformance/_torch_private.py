"""Every private name of torch that the suite relies on."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.distributed._composable.replicate import replicate as replicate
from torch.distributed._shard import sharded_tensor as sharded_tensor
from torch.distributed._shard import sharding_spec as sharding_spec
from torch.distributed.optim import _NamedOptimizer
from torch.library import _scoped_library
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils.data.dataloader import _BaseDataLoaderIter

NamedOptimizer: Any = _NamedOptimizer
ShardedTensor = sharded_tensor.ShardedTensor
BatchNorm = _BatchNorm
scoped_library = _scoped_library
parse_to = torch._C._nn._parse_to  # what `Module.to` reads its arguments with
LoaderIterator = _BaseDataLoaderIter
LOADER_RESET, LOADER_NEXT_INDEX = "_reset", "_next_index"  # its methods that begin an epoch and ask the sampler
DDP_SYNC_BATCH_NORM_CHECK = "_passing_sync_batchnorm_handle"  # it refuses the CPU
MODULE_CALL = "_call_impl"  # the method of nn.Module that runs a module's hooks and its forward
# `clip_grad_norm_` looks the first one up at each call, however it was imported itself.
CLIPPING_FUNCTIONS = ((nn.utils.clip_grad, "_clip_grads_with_norm_"), (nn.utils, "clip_grads_with_norm_"))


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


def has_kernel(operator: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` has wrapped it, so that it has no memory of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hides operators from `__torch_function__`, and from the transforms of `torch.func`."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def local_tensor(tensor: Any) -> torch.Tensor:
    """Of a DTensor. Unlike `to_local()`, it is the same object each time."""
    values = tensor._local_tensor
    return values.wait() if hasattr(values, "wait") else values


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Also those that are None."""
    return dict(module._buffers)


def persistent_buffers(module: nn.Module) -> dict[str, Any]:
    return {name: one for name, one in module._buffers.items() if name not in module._non_persistent_buffers_set}


def forget_compilations() -> None:
    torch._dynamo.reset()


def hold_parameters(module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    """Unlike `register_parameter`, this takes any name."""
    module._parameters.update(parameters)


def replicate_with_fsdp(module: nn.Module, /, **options: Any) -> Any:
    from torch.distributed._composable import replicate_with_fsdp as home

    return home.replicate(module, **options)
