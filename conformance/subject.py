"""What a check is given: the implementation, and the rank and device that it runs on."""

import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .errors import CannotRun, Inapplicable, Mismatch


@dataclass(frozen=True)
class Subject:
    impl: Any
    device: torch.device
    rank: int = 0
    world_size: int = 1

    def random(self, shape: Any, dtype: torch.dtype, *seed: object) -> torch.Tensor:
        """Normal numbers that depend on `seed` alone, whatever the device and the global generator."""
        generator = torch.Generator().manual_seed(zlib.crc32(ascii(seed).encode()))
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(tuple(shape), dtype=wide, generator=generator).to(self.device, dtype)


def in_one_buffer(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Equal tensors that are slices of one buffer for each dtype, as in a model with flattened parameters."""
    slices = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        members = [tensor.flatten() for tensor in tensors if tensor.dtype == dtype]
        slices[dtype] = iter(torch.cat(members).split([len(member) for member in members]))
    return [next(slices[tensor.dtype]).view(tensor.shape).detach() for tensor in tensors]


@contextmanager
def trusted() -> Iterator[None]:
    """Marks work that involves no implementation. An error in it is never held against one."""
    try:
        yield
    except (Inapplicable, CannotRun, Mismatch):
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Inapplicable(f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}") from error
