"""The global random generators: of torch, its device, Python and NumPy."""

import hashlib
import pickle
import random
import zlib
from typing import Any

import numpy
import torch

from conformance.ranks import hardware


def seed_everything(*occasion: object) -> None:
    seed = zlib.crc32(repr(occasion).encode())
    seed_on_the_cpu(seed)
    if hardware.current_device().type != "cpu":
        torch.manual_seed(seed)  # where there is no accelerator, this costs more than a small step


def seed_on_the_cpu(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def states() -> dict[str, Any]:
    """As plain data, which can be read without torch."""
    found = {"cpu": torch.get_rng_state().numpy(), "python": random.getstate(), "numpy": numpy.random.get_state()}
    device = hardware.current_device()
    if device.type != "cpu":
        found["device"] = torch.get_device_module(device).get_rng_state(device).numpy()
    return found


def restore(saved: dict[str, Any]) -> None:
    torch.set_rng_state(torch.tensor(saved["cpu"]))
    random.setstate(saved["python"])
    numpy.random.set_state(saved["numpy"])
    if "device" in saved:
        device = hardware.current_device()
        torch.get_device_module(device).set_rng_state(torch.tensor(saved["device"]), device)


def digests(saved: dict[str, Any]) -> dict[str, bytes]:
    return {kind: hashlib.sha256(pickle.dumps(state)).digest()[:16] for kind, state in saved.items()}
