"""The trainer's checkpoint: one file, keyed by names. All ranks hold the same state, so rank 0 writes it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..named import NamedOptimizer

FORMAT = 1
FILE = "trainer.pt"


def save(folder: Path, parts: Mapping[str, Any], device: torch.device) -> None:
    generators = _gathered(_generators(device))  # these alone differ among the ranks

    def write() -> None:
        states = {name: part.state_dict() for name, part in parts.items()}
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{FILE}.part").open("wb") as file:
            torch.save({"format": FORMAT, "parts": states, "generators": generators}, file)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the content
        (folder / f"{FILE}.part").replace(folder / FILE)

    _together(f"save into {folder}", write if dist.get_rank() == 0 else lambda: None)


def load(folder: Path, parts: Mapping[str, Any], device: torch.device) -> None:
    def read() -> None:
        saved = torch.load(folder / FILE, map_location="cpu", weights_only=True)
        if saved.get("format") != FORMAT:
            raise ValueError(f"it has format {saved.get('format')!r}, and this release reads format {FORMAT}")
        if saved["parts"].keys() != parts.keys():
            raise ValueError(f"it has {list(saved['parts'])}, and this trainer {list(parts)}: use the same recipe")
        _prepare(parts["optimizer"], saved["parts"]["optimizer"])
        for name, part in parts.items():
            part.load_state_dict(saved["parts"][name])
        if len(saved["generators"]) == dist.get_world_size():
            _set_generators(saved["generators"][dist.get_rank()], device)

    _together(f"load {folder / FILE}", read)


def _prepare(optimizer: NamedOptimizer, saved: Mapping[str, Any]) -> None:
    """Give it state to load into, for just those parameters that had been stepped."""
    stepped = {optimizer.named_parameters.get(name) for name in saved["state"]}
    optimizer.init_state()
    for parameter in optimizer.state.keys() - stepped:
        del optimizer.state[parameter]


def _together(what: str, action: Callable[[], None]) -> None:
    """Returns once all ranks are done, and raises on all if one did. A rank that went on alone would hang."""
    error = None
    try:
        action()
    except Exception as raised:
        error = raised
    for rank, trouble in enumerate(_gathered(error and f"{type(error).__name__}: {error}")):
        if trouble:
            raise RuntimeError(f"rank {rank} cannot {what}: {trouble}") from error


def _gathered(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _generators(device: torch.device) -> dict[str, Tensor]:
    on_card = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **on_card}


def _set_generators(states: Mapping[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
