"""The environment variables of a worker: the caller's, and torchrun's as they are true for the worker's own world."""

import os
from collections.abc import Sequence

_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK")
_WITHHELD = (
    *_TORCHRUN,
    *("GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
    "PYTHONWARNINGS",  # a warning never fails a check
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
    variables = {}
    for name, value in os.environ.items():
        if name not in _WITHHELD and not name.startswith("TORCHELASTIC_"):
            variables[name] = value
    return variables | _IMPOSED


def alike(one: dict[str, str], other: dict[str, str]) -> bool:
    """Whether two environments are equal, but for a variable that importing torch sets."""
    return {name for name, _ in one.items() ^ other.items()} <= {"TORCHINDUCTOR_CACHE_DIR"}


def of_rank(rank: int, machines: Sequence[int], master: tuple[str, int]) -> dict[str, str]:
    """torchrun's variables for one rank. `machines` has the machine of each rank in the world."""
    machine = machines[rank]
    address, port = master
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(machines[:rank].count(machine)),
        "WORLD_SIZE": str(len(machines)),
        "LOCAL_WORLD_SIZE": str(machines.count(machine)),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "GROUP_RANK": str(machine),
    }
