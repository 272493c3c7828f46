"""Lets DDP's reducer, which takes only plain tensors, train tensor-parallel parameters."""

from collections.abc import Container

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import _torch_private


class LocalShards:
    """Replaces each `DTensor` parameter by its local shard, at once, so that an optimizer built later holds the shard.

    During a forward the module sees `DTensor` views of those shards, through which their gradients flow.
    """

    def __init__(self, module: nn.Module, skip: Container[Tensor]) -> None:
        self._places: list[tuple[nn.Module, str, DTensor]] = []
        self._shards: dict[DTensor, nn.Parameter] = {}
        for owner in module.modules():
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                if isinstance(parameter, DTensor) and parameter not in skip:
                    self._places.append((owner, name, parameter))
                    self._shards[parameter] = nn.Parameter(parameter.to_local().detach(), parameter.requires_grad)
        self.show_local()

    def show_local(self) -> None:
        for owner, name, whole in self._places:
            _torch_private.put_parameter(owner, name, self._shards[whole])

    def show_distributed(self) -> None:
        for owner, name, whole in self._places:
            shard = self._shards[whole].view_as(self._shards[whole])
            if shard.requires_grad:
                shard.register_hook(_torch_private.waited)
            view = DTensor.from_local(
                shard, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
            )
            _torch_private.put_parameter(owner, name, view)
