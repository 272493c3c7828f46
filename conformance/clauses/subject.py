"""What a check is given: the implementation, and the rank and device that it runs on."""

import re
import traceback
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from conformance.compare import tally
from conformance.errors import CannotRun, Inapplicable, Mismatch
from conformance.ranks import hardware


@dataclass(frozen=True)
class Subject:
    impl: Any
    device: torch.device
    rank: int = 0
    world_size: int = 1
    stage: int = 0
    earlier: Any = None  # what the check returned on rank 0 in the stage before
    folder: Path | None = None  # for a case that uses one: new for it, and the same for all ranks and stages

    def random(self, shape: Any, dtype: torch.dtype, *seed: object) -> torch.Tensor:
        """Normal numbers that depend on `seed` alone, whatever the device and the global generator."""
        return normal(shape, dtype, *seed).to(self.device)


def normal(shape: Any, dtype: torch.dtype, *seed: object) -> torch.Tensor:
    return _normal(tuple(shape), dtype.is_complex, ascii(seed)).to(dtype, copy=True)


@lru_cache(maxsize=1024)  # both sides of a comparison ask for the same numbers
def _normal(shape: tuple[int, ...], is_complex: bool, seed: str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    dtype = torch.complex128 if is_complex else torch.float64
    return torch.randn(shape, dtype=dtype, generator=generator)


def masked(values: torch.Tensor) -> torch.Tensor:
    """Set the first element to -inf in place, as an attention mask has it."""
    values.view(-1)[:1] = -torch.inf
    return values


def in_one_buffer(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Like `views_of_one_buffer`, but detached, as in a model with flattened parameters."""
    return [view.detach() for view in views_of_one_buffer(tensors)]


def views_of_one_buffer(tensors: list[Any]) -> list[torch.Tensor]:
    """Equal tensors that are slices of one buffer for each dtype."""
    slices = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        members = [tensor.flatten() for tensor in tensors if tensor.dtype == dtype]
        slices[dtype] = iter(torch.cat(members).split([len(member) for member in members]))
    return [next(slices[tensor.dtype]).view(tensor.shape) for tensor in tensors]


@contextmanager
def trusted() -> Iterator[None]:
    """Mark a block that does not call the implementation. An exception in it makes the case `Inapplicable`."""
    hardware.finish()  # an accelerator reports errors late, and those from before are the implementation's
    try:
        with _noting_nondeterminism():
            yield
        hardware.finish()
    except (Inapplicable, CannotRun, Mismatch):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise Inapplicable(f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}") from error


@contextmanager
def _noting_nondeterminism() -> Iterator[None]:
    """Workers on an accelerator ask for deterministic kernels. Record torch's warning where it has none."""
    if hardware.current_device().type == "cpu":
        yield
        return
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # some kernels warn once in a process, and a worker serves many cases
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            yield
        finally:
            torch.set_warn_always(before)
            for warning in caught:
                message = str(warning.message)
                if re.search("not have a deterministic|non-deterministic|not deterministic", message):
                    tally.judge_varies(re.split(r"[,.] ", message)[0])
