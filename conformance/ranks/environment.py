"""The environment variables of a worker: the caller's, and torchrun's as they are true for the worker's own world."""

import os
from collections.abc import Sequence

_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK")
_WITHHELD = (
    *_TORCHRUN,
    *("GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
    "PYTHONWARNINGS",  # a warning is no fault
    "PYTEST_CURRENT_TEST",  # it changes with each test, and would cost a new fork server each time
)
_IMPOSED = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check initialises CUDA, which a fork cannot inherit
}

# A process that has these before it first uses CUDA or ROCm finds no card.
NO_CARDS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def inherited() -> dict[str, str]:
    """What a fork server that was started now would get."""
    names = (name for name in os.environ if name not in _WITHHELD and not name.startswith("TORCHELASTIC_"))
    return {name: os.environ[name] for name in names} | _IMPOSED


def alike(one: dict[str, str], other: dict[str, str]) -> bool:
    """Whether a fork server with the one can stand for the other. Importing torch fills in its cache's usual place."""
    return {name for name, _ in one.items() ^ other.items()} <= {"TORCHINDUCTOR_CACHE_DIR"}


def of_rank(rank: int, machines: Sequence[int], master: tuple[str, int]) -> dict[str, str]:
    """`machines` says where each rank of the world is."""
    here = machines[rank]
    values = (rank, machines[:rank].count(here), len(machines), machines.count(here), *master, here)
    return dict(zip(_TORCHRUN, map(str, values), strict=True))
