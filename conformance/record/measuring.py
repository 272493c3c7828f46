"""Makes the summary of a tensor, on the rank that holds it and without a collective."""

import hashlib
from functools import cache
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from conformance import _torch_private

from .summary import SKETCH_SIZE, Summary

_BLOCK_ROWS = 512  # a block of so many rows of the sketch's width stays in the cache


def summarise(tensor: Tensor) -> Summary:
    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    values = on_cpu(tensor)
    own_digest = digest_of_values(values)
    shard: tuple[int, ...] = ()
    if isinstance(tensor, DTensor):
        values, shard = _in_place_among_zeros(tensor, values)
    sketch, infinities, nans = _sketch(_flat_numbers(values))
    return Summary(shape, dtype, own_digest, sketch, infinities, nans, shard)


def digest(tensor: Tensor) -> bytes:
    return digest_of_values(on_cpu(tensor))


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares memory with `tensor`."""
    if isinstance(tensor, DTensor):
        return _torch_private.local_tensor(tensor)
    return tensor


def has_values(tensor: Tensor) -> bool:
    """False for a lazy or meta tensor, and for one whose memory a wrapper has freed until it gathers it."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or _torch_private.is_traced(tensor):
        return False
    tensor = local(tensor)
    if tensor.layout != torch.strided or tensor.numel() == 0 or type(tensor) not in (Tensor, torch.nn.Parameter):
        return True
    return tensor.untyped_storage().nbytes() > 0


def on_cpu(tensor: Tensor) -> Tensor:
    """The local values, dense and contiguous."""
    values = local(tensor).detach()
    if values.is_quantized:
        values = values.dequantize()
    if values.layout != torch.strided:
        values = values.to_dense()
    return values.resolve_conj().resolve_neg().cpu().contiguous()


def digest_of_values(values: Tensor) -> bytes:
    return hashlib.sha256(as_bytes(values)).digest()[:16]


def as_bytes(values: Tensor) -> memoryview:
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data


def _flat_numbers(values: Tensor) -> numpy.ndarray:
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.is_floating_point() and values.itemsize < 4:  # NumPy lacks most of these types
        values = values.float()
    return values.numpy().reshape(-1)


def _sketch(numbers: numpy.ndarray) -> tuple[numpy.ndarray, int, int]:
    """Also returns how many of the numbers are infinite, and how many are NaN."""
    with numpy.errstate(all="ignore"):
        sketch = _signed_sums(numbers)
    if numpy.isfinite(sketch).all():
        return sketch, 0, 0
    finite = numpy.nan_to_num(numbers, nan=0, posinf=0, neginf=0)
    return _signed_sums(finite), int(numpy.isinf(numbers).sum()), int(numpy.isnan(numbers).sum())


def _signed_sums(numbers: numpy.ndarray) -> numpy.ndarray:
    """A count sketch: each number gets a fixed random sign, and is added to the entry of its position's remainder."""
    if len(numbers) <= SKETCH_SIZE:
        return numbers.astype(numpy.float64)
    signs, sketch = _signs(), numpy.zeros(SKETCH_SIZE)
    for block_number, start in enumerate(range(0, len(numbers), signs.size)):
        block = numbers[start : start + signs.size]
        signed = numpy.zeros(-(-len(block) // SKETCH_SIZE) * SKETCH_SIZE)
        numpy.multiply(block, signs[: len(block)], out=signed[: len(block)])
        sums = signed.reshape(-1, SKETCH_SIZE).sum(axis=0)
        offset = block_number * 7 % (signs.size - SKETCH_SIZE)  # so that equal blocks neither add up nor cancel
        sketch += sums * signs[offset : offset + SKETCH_SIZE]
    return sketch


@cache
def _signs() -> numpy.ndarray:
    return numpy.random.default_rng(0).choice([-1.0, 1.0], _BLOCK_ROWS * SKETCH_SIZE)


def _in_place_among_zeros(tensor: DTensor, values: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A tensor of the whole shape, such that those of all distinct shards add up to the DTensor."""
    mesh, shard = tensor.device_mesh, []
    for position, (coordinate, placement) in enumerate(zip(mesh.get_coordinate() or (), tensor.placements)):  # noqa: B905
        if placement.is_replicate() or mesh.size(position) == 1:
            continue
        shard.append(coordinate)
        if getattr(placement, "reduce_op", None) == "avg":
            values = values / mesh.size(position)
    if values.shape == tensor.shape:
        return values, tuple(shard)
    whole = values.new_zeros(tensor.shape)
    if values.numel():
        indices = [_local_indices(mesh, tensor.placements, dim, size) for dim, size in enumerate(tensor.shape)]
        whole[torch.meshgrid(*indices, indexing="ij")] = values
    return whole, tuple(shard)


@cache
def _local_indices(mesh: Any, placements: tuple[Any, ...], dim: int, size: int) -> Tensor:
    """Which positions along `dim` this rank holds. Torch shards the positions themselves, as it did the values."""
    along_dim = [placement if getattr(placement, "dim", None) == dim else Replicate() for placement in placements]
    positions = torch.arange(size).view(*[1] * dim, size)
    return distribute_tensor(positions, mesh, along_dim, src_data_rank=None).to_local().flatten().cpu()
