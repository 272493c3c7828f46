"""Data parallelism in place: calls to the module go through a DistributedDataParallel that is kept out of sight."""

import inspect

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_any_only, tree_map_only

from .tensor_parallel import localise

DDP_OPTIONS = frozenset(inspect.signature(DistributedDataParallel.__init__).parameters) - {"self", "module"}


def replicate(module, ignored_modules=None, **kwargs):
    """Make `module` data parallel from its first call on, and return it. Takes `device_id` and DDP's options."""
    if isinstance(module, Replicated):
        raise ValueError("this module is replicated already")
    replica = Replica(module, tuple(() if ignored_modules is None else ignored_modules), kwargs)
    base = type(module)
    module.__class__ = type(base)(base.__name__, (Replicated, base), {"_unreplicated": base})
    module._replica = replica
    return module


class Replicated:
    """Mixed into the module's class. Wrapping `__call__` puts all of the module's hooks inside DDP's forward."""

    def __new__(cls, *args, **kwargs):
        # Containers make a slice by calling their own class. A slice is an ordinary module.
        return cls._unreplicated(*args, **kwargs)

    def __call__(self, /, *args, **kwargs):
        return self._replica.run(args, kwargs)

    def __deepcopy__(self, memo):
        raise TypeError("a replicated module cannot be copied; copy its state_dict()")

    def __reduce_ex__(self, protocol):
        raise TypeError("a replicated module cannot be pickled; save its state_dict()")

    def set_requires_gradient_sync(self, requires_gradient_sync):
        """Turn the averaging of gradients on or off, from the next forward on. Returns the module."""
        self._replica.sync = bool(requires_gradient_sync)
        return self

    def register_comm_hook(self, state, hook):
        """Have `hook(state, bucket)` reduce the gradients. Returns the module."""
        if self._replica.ddp is not None or self._replica.comm_hook is not None:
            raise ValueError("only one communication hook can be registered, and only before the first forward")
        self._replica.comm_hook = state, hook
        return self


class Body(nn.Module):
    """What DDP wraps: the module as it was before `replicate`, less what others own."""

    def __init__(self, model, ignored):
        super().__init__()
        self.model, self.ignored = model, ignored
        foreign = _foreign(model, ignored, nn.Module.parameters)
        names = [name for name, param in model.named_parameters(remove_duplicate=False) if param in foreign]
        names += getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        self._ddp_params_and_buffers_to_ignore = [f"model.{name}" for name in names]

    def named_buffers(self, *args, **kwargs):
        # DDP asks before each broadcast. A list of names would miss the buffers that are made later.
        foreign = _foreign(self.model, self.ignored, nn.Module.buffers)
        return ((name, buffer) for name, buffer in super().named_buffers(*args, **kwargs) if buffer not in foreign)

    def forward(self, args, kwargs):
        return super(Replicated, self.model).__call__(*args, **kwargs)


class Replica:
    """All that `replicate` keeps about one module."""

    def __init__(self, module, ignored, options):
        _refuse_sharded(module)
        if not all(isinstance(item, nn.Module) for item in ignored):
            raise TypeError("ignored_modules takes modules")
        self.module, self.ignored = module, ignored
        self.options, self.on_cpu = _translate(options)
        self.ddp = self.comm_hook = None
        self.sync, self.running = True, False
        self.shards = []
        self._localise()  # Now, so that an optimizer built next gets the parameters that will be trained.

    def _localise(self):
        self.shards += localise(self.module, _foreign(self.module, self.ignored, nn.Module.parameters))

    @torch.compiler.disable
    def _set_up(self):
        _refuse_sharded(self.module)
        # Buckets that were made under inference_mode could never be written during training.
        with torch.inference_mode(False), torch.enable_grad():
            self._localise()
            ddp = DistributedDataParallel(Body(self.module, self.ignored), **self.options)
        if self.comm_hook is not None:
            ddp.register_comm_hook(*self.comm_hook)
        self.ddp = ddp

    @torch.compiler.disable(recursive=False)
    def run(self, args, kwargs):
        if self.running:  # A module that calls itself is still in the same forward.
            return self.ddp.module(args, kwargs)
        if self.ddp is None:
            self._set_up()
        if self.on_cpu:
            args, kwargs = _to_cpu((args, kwargs))
        self.ddp.require_backward_grad_sync = self.sync
        for shards in self.shards:
            shards.show()
        self.running = True
        try:
            return self.ddp(args, kwargs)
        finally:
            self.running = False
            for shards in self.shards:
                shards.hide()


def _translate(options):
    """DDP's keywords for those of `replicate`, and whether inputs go to the CPU, which DDP cannot be told."""
    device, mesh = options.pop("device_id", None), options.pop("device_mesh", None)
    if unknown := options.keys() - DDP_OPTIONS:
        raise ValueError(f"replicate() has no option {', '.join(sorted(unknown))}")
    if isinstance(device, bool) or not isinstance(device, int | torch.device | None):
        raise TypeError(f"device_id is a torch.device, an index or None, not {device!r}")
    on_cpu = isinstance(device, torch.device) and device.type == "cpu"
    if device is not None and options.get("device_ids"):
        raise ValueError("give device_id or device_ids, not both")
    if device is not None and not on_cpu:
        options["device_ids"] = [device]
    if mesh is not None:
        if mesh.ndim != 1 or options.get("process_group") is not None:
            raise ValueError("device_mesh must have one dimension, and come without process_group")
        # Given a submesh, DDP would localise every DTensor, those of fully_shard too.
        options["process_group"] = mesh.get_group()
    if (delayed := options.get("delay_all_reduce_named_params")) is not None:
        options["delay_all_reduce_named_params"] = [(f"model.{name}", param) for name, param in delayed]
    return options, on_cpu


def _refuse_sharded(module):
    if isinstance(module, FSDPModule):
        raise TypeError("fully_shard manages this module; replicate its parent instead")


@torch.compiler.disable
def _foreign(root, ignored, members):
    owners = [*ignored, *(module for module in root.modules() if isinstance(module, FSDPModule))]
    return {tensor for owner in owners for tensor in members(owner)}


@torch.compiler.disable
def _to_cpu(inputs):
    # Mapping rebuilds the containers, which a forward that writes to its arguments would notice.
    if tree_any_only(torch.Tensor, lambda tensor: not tensor.is_cpu, inputs):
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, inputs)
    return inputs
