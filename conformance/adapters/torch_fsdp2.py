"""`fully_shard` over all ranks, with its `MixedPrecisionPolicy`, saved by `torch.distributed.checkpoint`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from reference import Recipe

from ..ranks import hardware
from ._fsdp import allow_unused_parameters
from ._loop import TorchLoop, groups


def make_trainer(model: nn.Module, recipe: Recipe) -> "Trainer":
    return Trainer(model, recipe, hardware.mesh((dist.get_world_size(),)))


class Trainer(TorchLoop):
    def __init__(self, model: nn.Module, recipe: Recipe, mesh: DeviceMesh) -> None:
        if any(options.get("fused") for options in (recipe.options, *(recipe.groups or ()))):
            _try_fused_step(recipe, mesh)
        dtype = getattr(torch, recipe.precision)
        for buffer in model.to(recipe.device).buffers():  # the policy leaves buffers to the user
            buffer.data = buffer.to(dtype) if buffer.is_floating_point() else buffer
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        # A layer that is sharded by itself communicates when it is called, so no rank may skip it.
        for module in (*(() if recipe.unused else _layers(model)), model):
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy)
        if recipe.unused:
            allow_unused_parameters(sharded)
        super().__init__(model, sharded, recipe.optimizer(groups(model, recipe), **recipe.options), recipe)

    @contextmanager
    def reducing(self, wanted: bool) -> Iterator[None]:
        self.wrapped.set_requires_gradient_sync(wanted)
        yield

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, **self.extras()}


def _try_fused_step(recipe: Recipe, mesh: DeviceMesh) -> None:
    """DTensor lacks some fused optimizers. It raises NotImplementedError at the first step, and the suite asks now."""
    param = nn.Parameter(DTensor.from_local(torch.zeros(1, device=recipe.device), mesh))
    param.grad = torch.zeros_like(param)
    recipe.optimizer([param], fused=True).step()


def _layers(model: nn.Module) -> list[nn.Module]:
    """The children that can be sharded by themselves: they have a forward, and parameters that nothing else has."""
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    children = [child for child in model.children() if not isinstance(child, nn.ModuleList | nn.ModuleDict)]
    return [child for child in children if {uses[param] for param in child.parameters()} == {1}]
