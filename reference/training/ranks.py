"""Keeps the ranks in step: what fails on one rank raises on all. A rank that went on alone would hang."""

import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


@contextmanager
def together(what: str, device: torch.device, wrap: bool = False) -> Iterator[list[Any]]:
    """Runs a block without collectives on every rank, and raises on all if it raised on one.

    The block gets a list, to which it adds facts that must be the same on all ranks. A rank that failed raises its own
    error, unless `wrap` is set, and the others raise `RuntimeError`.
    """
    facts: list[Any] = []
    error = None
    try:
        yield facts
    except Exception as raised:
        error = raised
    raise_on_all(error, what, device, facts, wrap)


def raise_on_all(
    error: Exception | None, what: str, device: torch.device, facts: list[Any] | None = None, wrap: bool = False
) -> None:
    """Where all is well, this costs one reduction of three numbers."""
    checksum = zlib.crc32(repr(facts).encode())
    summary = torch.tensor([error is not None, checksum, -checksum], dtype=torch.int64, device=device)
    dist.all_reduce(summary, dist.ReduceOp.MAX)
    any_failed, largest, minus_smallest = summary.tolist()
    if any_failed:
        _raise_failure(error, what, wrap)
    if largest != -minus_smallest:
        _raise_disagreement(facts or [], what)


def gather(value: Any) -> list[Any]:
    """Each rank's `value`, on every rank."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def copy_from_rank_0(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        value = tensor.detach().contiguous()
        dist.broadcast(value, 0)
        tensor.detach().copy_(value)


def _raise_failure(error: Exception | None, what: str, wrap: bool) -> None:
    description = None
    if error is not None:
        description = f"{type(error).__name__}: {error}"
    descriptions = gather(description)
    if error is not None and not wrap:
        raise error
    for rank, description in enumerate(descriptions):
        if description is not None:
            raise RuntimeError(f"rank {rank} cannot {what}: {description}") from error


def _raise_disagreement(facts: list[Any], what: str) -> None:
    by_rank = gather([repr(fact) for fact in facts])
    for rank, own in enumerate(by_rank):
        for first, other in itertools.zip_longest(by_rank[0], own, fillvalue="nothing"):
            if first != other:
                raise RuntimeError(
                    f"the ranks cannot {what}: rank 0 has {first} where rank {rank} has {other}. "
                    "Make that the same on every rank"
                )
