"""The random generators that a step may draw from: the global ones, and those that are attributes of a module."""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Access = tuple[Callable[[], Any], Callable[[Any], object]]  # to get the state, and to set it


def states(model: nn.Module, device: torch.device) -> dict[str, Any]:
    return {name: get_state() for name, (get_state, _) in _generators(model, device).items()}


def restore(saved: Mapping[str, Any], model: nn.Module, device: torch.device) -> None:
    """One that only one side has is passed over, as that of a card is when the run goes on without one."""
    for name, (_, set_state) in _generators(model, device).items():
        if name not in saved:
            continue
        state = saved[name]
        if isinstance(state, Tensor):
            state = state.cpu()
        set_state(state)


def _generators(model: nn.Module, device: torch.device) -> dict[str, Access]:
    found: dict[str, Access] = {
        "cpu": (torch.get_rng_state, torch.set_rng_state),
        "python": (random.getstate, random.setstate),
    }
    if device.type != "cpu":
        card = torch.get_device_module(device)
        found[device.type] = (lambda: card.get_rng_state(device), lambda state: card.set_rng_state(state, device))
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        found["numpy"] = _access_to_random_state(numpy.random)
    for prefix, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            access = _access_to(value, numpy)
            if access is not None:
                found[f"{prefix}.{name}"] = access
    return found


def _access_to(value: Any, numpy: Any) -> Access | None:
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if numpy is not None and isinstance(value, numpy.random.RandomState):
        return _access_to_random_state(value)
    if numpy is not None and isinstance(value, numpy.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return None


def _access_to_random_state(generator: Any) -> Access:
    return lambda: generator.get_state(legacy=False), generator.set_state
