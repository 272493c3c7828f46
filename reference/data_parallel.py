"""`replicate`: data parallelism that leaves the module in its place.

The module's class is swapped for a subclass whose `__call__` goes through a `DistributedDataParallel` that the first
forward builds. That DDP wraps the real module, hooks and all, so parameters, buffers and sparse gradients behave as
they do under DDP itself.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from . import _torch_private
from .tensor_parallel import LocalShards

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def replicate(module: ModuleT, ignored_modules: Iterable[nn.Module] | None = None, **kwargs: Any) -> ModuleT:
    """Make `module` data-parallel in place, and return it.

    `kwargs` are `device_id` and the options of `DistributedDataParallel`. Set-up waits for the first forward, so the
    module may still be cast, moved or frozen. `ignored_modules` and `fully_shard` children are left to their owners.
    """
    if isinstance(module, Replicated):
        raise AssertionError(f"this {type(module).__name__} is replicated already: call replicate once")
    _refuse_sharded(module)
    replica = _Replica(module, list(ignored_modules or ()), _ddp_options(kwargs))
    vars(module)["_replica"] = replica
    plain = type(module)
    module.__class__ = type(f"Replicated{plain.__name__}", (Replicated, plain), {"_plain_class": plain})
    return module


def _state(module: nn.Module) -> "_Replica | None":
    """`replicate.state(module)`: what `replicate` keeps for this module, or None if it was not applied to it."""
    return vars(module).get("_replica")


replicate.state = _state  # type: ignore[attr-defined]


class Replicated:
    """What a module gains from `replicate`."""

    _replica: "_Replica"
    _plain_class: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A container builds its slices from its own class. They are plain modules.
        return cls._plain_class(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replica.forward(args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise AssertionError("a replicated module cannot be copied: copy it before replicate, or use its state_dict()")

    def set_requires_gradient_sync(self, requires_gradient_sync: bool) -> None:
        """From the next forward on, average gradients over the ranks (True) or accumulate them locally (False)."""
        self._replica.syncs_gradients = requires_gradient_sync

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Let `hook(state, bucket)` reduce the gradients, as in `DistributedDataParallel.register_comm_hook`."""
        self._replica.register_comm_hook(state, hook)


class _Replica:
    """One module's options and DDP. Not a module itself, so it stays out of `state_dict()` and `modules()`."""

    def __init__(self, module: nn.Module, ignored_modules: list[nn.Module], options: dict[str, Any]) -> None:
        self.module, self.ignored_modules, self.options = module, ignored_modules, options
        self.shards = LocalShards(module, skip=self.ignored_tensors())
        self.syncs_gradients = True
        self.comm_hook: tuple[object, Callable[..., Any]] | None = None
        self.ddp: DistributedDataParallel | None = None

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.ddp is None:
            self.ddp = self.build_ddp()
        with nullcontext() if self.syncs_gradients else self.ddp.no_sync():
            return self.ddp(args, kwargs)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if self.comm_hook is not None:
            raise RuntimeError("a communication hook is registered already, and there can be only one")
        if self.ddp is not None:
            self.ddp.register_comm_hook(state, hook)
        self.comm_hook = (state, hook)

    @torch.compiler.disable
    def build_ddp(self) -> DistributedDataParallel:
        _refuse_sharded(self.module)
        body = _Body(self.module, self.shards)
        ignored = self.ignored_tensors()
        _torch_private.set_ddp_ignore_list(body, [name for name, tensor in _tensors(body) if tensor in ignored])
        # The buckets outlive this forward, so they must not be inference tensors.
        with torch.inference_mode(False):
            ddp = DistributedDataParallel(body, **self.options)
        if self.comm_hook is not None:
            ddp.register_comm_hook(*self.comm_hook)
        return ddp

    def ignored_tensors(self) -> set[Tensor]:
        """By identity, so that a tied tensor is ignored under all of its names."""
        listed = set(_torch_private.ddp_ignore_list(self.module))
        owned = [child for child in self.module.modules() if isinstance(child, FSDPModule)]
        return {
            *(tensor for name, tensor in _tensors(self.module) if name in listed),
            *(tensor for child in (*self.ignored_modules, *owned) for _, tensor in _tensors(child)),
            *(parameter for _, parameter in self.options.get("delay_all_reduce_named_params") or ()),
        }


class _Body(nn.Module):
    """What DDP wraps: the module's ordinary call, with its own hooks."""

    def __init__(self, module: nn.Module, shards: LocalShards) -> None:
        super().__init__()
        self.module, self.shards = module, shards

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.shards.show_distributed()
        try:
            return super(Replicated, self.module).__call__(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.shards.show_local()


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _refuse_sharded(module: nn.Module) -> None:
    if isinstance(module, FSDPModule):
        raise RuntimeError(f"fully_shard manages this {type(module).__name__}: replicate a parent of it instead")


def _ddp_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = dict(kwargs)
    device = options.pop("device_id", None)
    if not isinstance(device, int | torch.device | None):
        raise RuntimeError(f"device_id is {device!r}: pass a torch.device, an accelerator's index or None")
    known = inspect.signature(DistributedDataParallel).parameters.keys() - {"module"}
    if unknown := options.keys() - known:
        raise TypeError(f"replicate has no option {sorted(unknown)}: it takes device_id and {sorted(known)}")
    if device is not None and getattr(device, "type", None) != "cpu":
        options["device_ids"] = [device]
    if (mesh := options.pop("device_mesh", None)) is not None:
        if mesh.ndim != 1 or options.get("process_group") is not None:
            raise RuntimeError(f"pass either process_group or a 1-D device_mesh, such as mesh['data'], not {mesh}")
        # Given the mesh itself, DDP would replace tensor-parallel parameters after the optimizer was built.
        options["process_group"] = mesh.get_group()
    return options
