"""Refuses a check that would not fit in the free memory or on the disk."""

import shutil
from pathlib import Path

import psutil

from conformance.errors import CannotRun

_BASE_BYTES = 1_500_000_000  # torch and the idle workers
_COPIES_FOR_A_RANK = 7  # weights, gradients, DDP's buckets, Adam's two moments, and a checkpoint being read
_COPIES_ON_DISK = 12  # four checkpoints with Adam's state


def require_room(model_bytes: int, ranks: int, folder: Path, saves: bool) -> None:
    model = f"a model of {_gigabytes(model_bytes)}"
    memory, free = _BASE_BYTES + _COPIES_FOR_A_RANK * ranks * model_bytes, psutil.virtual_memory().available
    if memory - _BASE_BYTES > free:
        raise CannotRun(
            f"{model} needs about {_gigabytes(memory)} of memory on {ranks} ranks, and {_gigabytes(free)} are free: "
            "check a smaller model of the same kind, or fewer ranks"
        )
    disk, free = _COPIES_ON_DISK * model_bytes, shutil.disk_usage(folder).free
    if saves and disk > free:
        raise CannotRun(
            f"the checkpoints of {model} need about {_gigabytes(disk)}, and {_gigabytes(free)} are free in {folder}: "
            "set TMPDIR to another disk, or check a smaller model"
        )


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
