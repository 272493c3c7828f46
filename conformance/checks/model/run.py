"""What the runs of the model check share: each calls the user's functions in the same order, with the same seeds."""

from collections.abc import Mapping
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

from .job import Job


class Run(Loop):
    """One rank of one run. It has a process to itself, so whatever state those functions keep starts anew."""

    called: Any
    batch: Any

    def __init__(self, job: Job) -> None:
        self.job, self.rank, self.size = job, dist.get_rank(), dist.get_world_size()
        self.record = Record(job.folder, self.rank)

    def build(self) -> None:
        seed_everything("model", self.rank)  # ranks start apart, as in a real job, unless `build_model` sets a seed
        model = self.job.build_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"build_model returned a {type(model).__name__}, and must return an nn.Module")
        super().__init__(model.to(hardware.current_device()))
        self.called = self.model

    def draw_batch(self, number: int) -> Any:
        """For all ranks in turn, as one process would. Each rank has a copy of a generator that they should share."""
        for rank in range(self.size):
            seed_everything("batch", rank, number)
            batch = self.job.build_batch(rank, number)
            if rank == self.rank:
                own = map_tensors(lambda tensor: _copy(tensor, torch.device("cpu")), batch)
        return own

    def forward(self, number: int) -> Tensor:
        # A copy, since a model may write to its input.
        batch = map_tensors(lambda tensor: _copy(tensor, hardware.current_device()), self.batch)
        seed_everything("forward", self.rank, number)  # the same dropout in every run
        loss = self.job.loss(self.called, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"loss returned {found}, and must return a scalar tensor")
        return loss

    def precision(self, dtype: torch.dtype, reduced: bool = False) -> torch.dtype:
        """The coarsest that a value of this dtype has been through."""
        stated = (self.job.compute_dtype, self.job.reduce_dtype if reduced else None)
        return tolerance.coarsest(dtype, *(getattr(torch, name) for name in stated if name))

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        dist.all_reduce(tensor.div_(self.size))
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
    return torch.zeros_like(param) if param.grad is None else param.grad.detach().to_dense()


def fingerprint(gradient: Tensor | None) -> str:
    """The same for equal numbers. Adding zero turns -0.0 into 0.0."""
    return "" if gradient is None else digest(gradient.detach().to_dense() + 0)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
