"""`replicate`: data parallelism that leaves the module in its place.

The module's class is swapped for a subclass whose `__call__` goes through a `DistributedDataParallel` that the first
forward builds. That DDP wraps the real module, hooks and all, so parameters, buffers and sparse gradients behave as
they do under DDP itself.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from . import _torch_private
from .arguments import as_list
from .parameter_watch import ParameterWatch
from .tensor_parallel import LocalShards

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def replicate(module: ModuleT, ignored_modules: Iterable[nn.Module] | None = None, **kwargs: Any) -> ModuleT:
    """Make a module data-parallel in place: it gets rank 0's weights, and its gradients are averaged over the ranks.

    Set-up waits for the first forward, so until then the module may be cast, moved, frozen or given other layers.
    After a later change of that kind, call `replicate.state(module).reset()` on every rank, between two steps. A
    forward raises `RuntimeError` if it would otherwise let the ranks drift apart.

    Args:
        module: The model. It keeps its parameters and the keys of its `state_dict()`.
        ignored_modules: Submodules that are neither broadcast nor reduced. Nor are those that `fully_shard` manages.
        **kwargs: `device_id`, a device to move the inputs to, and the options of `DistributedDataParallel`.

    Returns:
        `module`, which is now also a `Replicated`.

    Raises:
        AssertionError: If `module` is replicated already.
        RuntimeError: If `fully_shard` manages `module` itself, `device_id` is no device, or `device_mesh` is not 1-D
            or comes with a `process_group`.
        TypeError: If an option is unknown, or `ignored_modules` holds something else than modules.
        ValueError: If an argument is a generator that has been used up.

    Examples:
        >>> import torch, reference  # on every rank, after torch.distributed.init_process_group()
        >>> model = reference.replicate(torch.nn.Linear(2, 1))
        >>> model(torch.ones(2)).backward()
        >>> model.weight.grad.tolist()
        [[1.0, 1.0]]
    """
    if isinstance(module, Replicated):
        raise AssertionError(f"this {type(module).__name__} is replicated already: call replicate once")
    _refuse_sharded(module)
    replica = _Replica(module, _module_list(ignored_modules), _ddp_options(kwargs))
    vars(module)["_replica"] = replica
    plain = type(module)
    module.__class__ = type(f"Replicated{plain.__name__}", (Replicated, plain), {"_plain_class": plain})
    return module


def _state(module: nn.Module) -> "_Replica | None":
    """`replicate.state(module)`: what `replicate` keeps for this module, or None if it was not applied to it."""
    return vars(module).get("_replica")


replicate.state = _state  # type: ignore[attr-defined]


class Replicated:
    """The methods that a module gains from `replicate`. It is for `isinstance`, and is not built directly.

    `copy.deepcopy` of such a module raises `AssertionError`.

    Examples:
        >>> import torch, reference  # on every rank, after torch.distributed.init_process_group()
        >>> model = reference.replicate(torch.nn.Linear(2, 1))
        >>> isinstance(model, reference.Replicated)
        True
        >>> for is_last in (False, True):  # two micro-batches, and one reduction
        ...     model.set_requires_gradient_sync(is_last)
        ...     model(torch.ones(2)).backward()
        >>> model.bias.grad.item()
        2.0
    """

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
        """Switch the averaging of gradients on or off, from the next forward on.

        Args:
            requires_gradient_sync: True averages over the ranks, also what was accumulated. False accumulates locally.
        """
        self._replica.syncs_gradients = requires_gradient_sync

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Let a hook reduce the gradients, as in `DistributedDataParallel.register_comm_hook`.

        Args:
            state: The hook's first argument.
            hook: `hook(state, bucket)` returns a future of the bucket's reduced gradients.

        Raises:
            RuntimeError: If a hook is registered already.
        """
        self._replica.register_comm_hook(state, hook)


class _Replica:
    """One module's options and DDP. Not a module itself, so it stays out of `state_dict()` and `modules()`."""

    def __init__(self, module: nn.Module, ignored_modules: list[nn.Module], options: dict[str, Any]) -> None:
        self.module, self.ignored_modules, self.options = module, ignored_modules, options
        self.shards = LocalShards(module, skip=self.ignored_tensors())
        self.syncs_gradients = True
        self.comm_hook: tuple[object, Callable[..., Any]] | None = None
        self.ddp: DistributedDataParallel | None = None
        self.watch = ParameterWatch({})
        self.had_buffers = False

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.ddp is None:
            self.ddp = self.build_ddp()
        elif torch.is_grad_enabled():
            self.refuse_changed_parameters()
        if self.syncs_gradients:
            return self.ddp(args, kwargs)
        with self.ddp.no_sync():
            return self.ddp(args, kwargs)

    def reset(self) -> None:
        """Let the next forward set up anew, and broadcast rank 0's weights. Call it on every rank, between steps."""
        if self.options.get("delay_all_reduce_named_params") or self.options.get("mixed_precision"):
            raise RuntimeError(
                "DDP cannot take back the hooks of delay_all_reduce_named_params and mixed_precision: "
                "load this module's state_dict() into a new one, and replicate that"
            )
        if self.ddp is not None:
            _torch_private.remove_reducer_hooks(self.ddp)
        self.ddp = None

    def is_outdated(self) -> bool:
        """Whether a DDP that was built now would manage other tensors."""
        if self.ddp is None:
            return False
        if not self.had_buffers and list(self.module.buffers()):
            return True  # DDP looks for new buffers only if it has some
        parameters = self.managed_parameters()
        return bool(self.watch.unsynchronised(parameters) or self.watch.awaited_in_vain(parameters))

    @torch.compiler.disable
    def refuse_changed_parameters(self) -> None:
        if self.options.get("mixed_precision"):
            return  # DDP itself casts the parameters in each forward
        parameters = self.managed_parameters()
        change = self.watch.unsynchronised(parameters)
        if change is None and self.needs_every_gradient(parameters):
            change = self.watch.awaited_in_vain(parameters)
        if change is not None:
            raise RuntimeError(
                f"the parameter {change} after the first forward, so the ranks would drift apart: "
                "call replicate.state(module).reset() on every rank after such a change"
            )

    def needs_every_gradient(self, parameters: dict[str, Tensor]) -> bool:
        """A module that is frozen as a whole, as a critic is in its generator's step, starts no reduction."""
        if not self.syncs_gradients:
            return False
        if self.options.get("find_unused_parameters") and not self.options.get("static_graph"):
            return False
        return any(parameter.requires_grad for parameter in parameters.values())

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
        ignored_names = [name for name, tensor in _tensors(body) if tensor in ignored]
        _torch_private.set_ddp_ignore_list(body, ignored_names)
        # The buckets outlive this forward, so they must not be inference tensors.
        with torch.inference_mode(False):
            ddp = DistributedDataParallel(body, **self.options)
            self.watch = ParameterWatch(self.managed_parameters())
        self.had_buffers = bool(list(self.module.buffers()))
        if self.comm_hook is not None:
            ddp.register_comm_hook(*self.comm_hook)
        return ddp

    def managed_parameters(self) -> dict[str, Tensor]:
        ignored = set(map(id, self.ignored_tensors()))
        return {name: parameter for name, parameter in self.module.named_parameters() if id(parameter) not in ignored}

    def ignored_tensors(self) -> set[Tensor]:
        """By identity, so that a tied tensor is ignored under all of its names."""
        ignored: set[Tensor] = set()
        listed = set(_torch_private.ddp_ignore_list(self.module))
        if listed:
            ignored.update(tensor for name, tensor in _tensors(self.module) if name in listed)
        sharded = [child for child in self.module.modules() if isinstance(child, FSDPModule)]
        for child in (*self.ignored_modules, *sharded):
            ignored.update(child.parameters(), child.buffers())
        for _, parameter in self.options.get("delay_all_reduce_named_params") or ():
            ignored.add(parameter)
        return ignored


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


def _module_list(ignored_modules: Iterable[nn.Module] | None) -> list[nn.Module]:
    if ignored_modules is None:
        return []
    if isinstance(ignored_modules, nn.Module):  # to iterate over a container would miss its own parameters
        return [ignored_modules]
    modules = as_list("ignored_modules", ignored_modules)
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ignored_modules holds a {type(module).__name__}: pass the submodules themselves")
    return modules


def _ddp_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = dict(kwargs)
    device = options.pop("device_id", None)
    if not isinstance(device, int | torch.device | None):
        raise RuntimeError(f"device_id is {device!r}: pass a torch.device, an accelerator's index or None")
    known = inspect.signature(DistributedDataParallel).parameters.keys() - {"module"}
    unknown = options.keys() - known
    if unknown:
        raise TypeError(f"replicate has no option {sorted(unknown)}: it takes device_id and {sorted(known)}")
    for name in ("device_ids", "delay_all_reduce_named_params", "bucket_cap_mb_list"):
        if options.get(name) is not None:
            options[name] = as_list(name, options[name])  # DDP reads them only at the first forward
    if device is not None and getattr(device, "type", None) != "cpu":
        options["device_ids"] = [device]
    mesh = options.pop("device_mesh", None)
    if mesh is not None:
        if mesh.ndim != 1 or options.get("process_group") is not None:
            raise RuntimeError(f"pass either process_group or a 1-D device_mesh, such as mesh['data'], not {mesh}")
        # Given the mesh itself, DDP would replace tensor-parallel parameters after the optimizer was built.
        options["process_group"] = mesh.get_group()
    return options
