"""What the runs of the model check share: each calls the user's functions in the same order, with the same seeds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from conformance.compare import tolerance
from conformance.compare.containers import map_tensors
from conformance.errors import UsageError
from conformance.ranks import hardware
from conformance.record.generators import seed_everything
from conformance.record.store import Record, digest
from conformance.training.loop import Loop

from .arguments import ModelArguments


class ModelRank(Loop):
    """One rank of one run. It has a process to itself, so whatever state the user's functions keep starts anew."""

    wrapped: Any  # what the user's loss calls
    batch: Any

    def __init__(self, arguments: ModelArguments, folder: Path) -> None:
        self.arguments = arguments
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.record = Record(folder, self.rank)

    def build(self) -> None:
        seed_everything("model", self.rank)  # ranks differ, as in a real job, unless `build_model` sets a seed
        model = self.arguments.build_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"build_model returned a {type(model).__name__}, and must return an nn.Module")
        super().__init__(model.to(hardware.current_device()))
        self.wrapped = self.model

    def draw_batch(self, number: int) -> Any:
        """Builds the batches of all ranks in turn, and returns this rank's.

        `build_batch` may draw from one generator. Each rank has a copy of it, and all would get the same batch.
        """
        for rank in range(self.world_size):
            seed_everything("batch", rank, number)
            batch = self.arguments.build_batch(rank, number)
            if rank == self.rank:
                own = map_tensors(lambda tensor: _copy(tensor, torch.device("cpu")), batch)
        return own

    def forward(self, number: int) -> Tensor:
        # A copy, since a model may write to its input.
        batch = map_tensors(lambda tensor: _copy(tensor, hardware.current_device()), self.batch)
        seed_everything("forward", self.rank, number)  # the same dropout in every run
        loss = self.arguments.loss(self.wrapped, batch)
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss returned a {type(loss).__name__}, and must return a scalar tensor")
        if loss.numel() != 1:
            raise TypeError(f"loss returned a tensor of shape {list(loss.shape)}, and must return a scalar tensor")
        return loss

    def compute_precision(self, dtype: torch.dtype) -> torch.dtype:
        """The coarsest dtype that a value of this dtype has been through in forward and backward."""
        return _coarser(dtype, self.arguments.compute_dtype)

    def reduce_precision(self, dtype: torch.dtype) -> torch.dtype:
        """The same for a gradient that has also been reduced."""
        return _coarser(self.compute_precision(dtype), self.arguments.reduce_dtype)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        dist.all_reduce(tensor.div_(self.world_size))
        return tensor


@torch.no_grad()
def restore(tensors: Mapping[str, Tensor], stored: Mapping[str, Any]) -> None:
    """Each tensor keeps its dtype. A buffer that the model makes or resizes as it runs is left to it."""
    for name, tensor in tensors.items():
        if name in stored and stored[name].shape == tensor.shape and tensor.layout == torch.strided:
            value = stored[name].load().to(tensor)
            if not torch.equal(tensor, value):  # an expanded buffer cannot be written
                tensor.copy_(value)


def dense_gradient(param: Tensor) -> Tensor:
    if param.grad is None:
        return torch.zeros_like(param)
    return param.grad.detach().to_dense()


def fingerprint(gradient: Tensor | None) -> str:
    """The same for equal numbers. Adding zero turns -0.0 into 0.0."""
    if gradient is None:
        return ""
    return digest(gradient.detach().to_dense() + 0)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(dtype)
        return tensor

    return map_tensors(cast, value)


def _coarser(dtype: torch.dtype, name: str | None) -> torch.dtype:
    if name is None:
        return dtype
    return tolerance.coarsest(dtype, getattr(torch, name))


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
