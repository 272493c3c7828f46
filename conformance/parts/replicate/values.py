"""The numbers of a case: its weights, batches and loss. They are the same on both sides."""

import torch
from torch import Tensor, nn

from conformance.clauses.subject import Subject
from conformance.compare.gathering import assign

from .layers import WIDTH


@torch.no_grad()
def fill(subject: Subject, module: nn.Module, *seed: object) -> None:
    """Give the parameters values that depend on the seed, and the floating-point buffers some that differ by rank."""
    for name, param in module.named_parameters():
        shape = param.shape
        if param.numel() >= 1000:
            shape = shape[-1:]  # a large one repeats one row
        if param.dtype == torch.int8:
            param.copy_(subject.random(shape, torch.float32, name, *seed).tanh() * 100)
        else:
            assign(param, subject.random(shape, param.dtype, name, *seed) / 2)
    for name, buffer in module.named_buffers():
        if buffer.is_floating_point():
            buffer.copy_(subject.random(buffer.shape, buffer.dtype, name, *seed, subject.rank).abs())


def cast(module: nn.Module, dtype: torch.dtype) -> None:
    """As `to`, but what is complex stays so."""
    for layer in module.modules():
        for param in layer.parameters(recurse=False):
            if param.is_floating_point():
                param.data = param.data.to(dtype)
        for name, buffer in layer.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(layer, name, buffer.to(dtype))


@torch.no_grad()
def perturb_weights(model: nn.Module, rank: int, how: str) -> None:
    """Makes the weights differ from rank 0's in a way that a checksum may miss: in "signs", the "last" one or "nan"."""
    if rank == 0:
        return
    for param in model.parameters():
        if how == "nan" and param.is_floating_point():
            param.fill_(torch.nan)
        elif how == "signs":
            param.neg_()
        elif param.numel():
            last_element = (-1,) * param.dim()
            param[last_element].neg_()


@torch.no_grad()
def shrink(model: nn.Module) -> None:
    """Moves the weights without regard to the gradients, so that both sides keep weights that are equal to the bit."""
    for param in model.parameters():
        if param.is_floating_point() or param.is_complex():
            param.mul_(0.875)


def batch(subject: Subject, seed: int, rank: int, *step: int) -> Tensor:
    """Ranks have different numbers of rows, which must not weight the mean."""
    return subject.random((3 + rank % 2, WIDTH), torch.float32, seed, rank, *step)


def loss(output: Tensor) -> Tensor:
    wide = output.double()
    return (wide + wide.square() / 4).mean()
