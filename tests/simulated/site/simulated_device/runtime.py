"""`torch.sim`, which stands where `torch.cuda` does."""

import contextlib
from types import SimpleNamespace

import torch

from .native import CARDS
from .native import fail_later as fail_later

Stream, Event = torch.Stream, torch.Event


def is_available():
    return CARDS > 0


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return CARDS


def get_device_properties(device=None):
    return SimpleNamespace(name="simulated card", simulated=True, total_memory=16 << 30)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def stream(stream):
    return contextlib.nullcontext()


def manual_seed_all(seed):
    for index in range(CARDS):
        torch.ops.sim.default_generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return torch.ops.sim.default_generator(_index(device)).get_state()


def set_rng_state(state, device=None):
    torch.ops.sim.default_generator(_index(device)).set_state(state)


def _index(device):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return current_device() if index is None else index
