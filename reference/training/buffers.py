"""What a model's `state_dict()` misses about its buffers: those that are not persistent, and changes of shape."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_private

# The shape, the dtype, and whether it is persistent. None stands for a buffer that is None.
Layout = tuple[tuple[int, ...], torch.dtype, bool] | None


def layouts(model: nn.Module) -> dict[str, Layout]:
    found: dict[str, Layout] = {}
    for prefix, module in model.named_modules():
        table, transient = _torch_private.buffer_tables(module)
        for name, buffer in table.items():
            layout = None
            if buffer is not None:
                layout = (tuple(buffer.shape), buffer.dtype, name not in transient)
            found[f"{prefix}.{name}".removeprefix(".")] = layout
    return found


def changed_layouts(model: nn.Module, initial: Mapping[str, Layout]) -> dict[str, Layout]:
    """Those that the run has changed, as a queue that grows or a cache that the first forward fills."""
    now = layouts(model)
    changed = {}
    for name in sorted(now.keys() | initial.keys()):
        if now.get(name) != initial.get(name):
            changed[name] = now.get(name)
    return changed


def reshape(model: nn.Module, initial: Mapping[str, Layout], saved: Mapping[str, Layout], device: torch.device) -> None:
    """Makes room for the saved buffers, given the changes that the saved run had made."""
    wanted = {name: initial.get(name) for name in changed_layouts(model, initial)} | dict(saved)
    now = layouts(model)
    for name, layout in wanted.items():
        if layout == now.get(name):
            continue
        path, _, own_name = name.rpartition(".")
        owner = model.get_submodule(path)
        if layout is not None:
            shape, dtype, is_persistent = layout
            owner.register_buffer(own_name, torch.empty(shape, dtype=dtype, device=device), is_persistent)
        elif name in initial:
            setattr(owner, own_name, None)
        else:
            delattr(owner, own_name)


def transient(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are not persistent."""
    found = {}
    for name, layout in layouts(model).items():
        if layout is not None and not layout[2]:
            found[name] = model.get_buffer(name).detach()
    return found


def restore_transient(model: nn.Module, saved: Mapping[str, Any]) -> None:
    live = transient(model)
    for name in sorted(live.keys() | saved.keys()):
        if name not in live or name not in saved or live[name].shape != saved[name].shape:
            raise ValueError(f"the buffer {name!r} is missing on one side, or has another shape: use the same model")
        if not torch.equal(live[name], saved[name].to(live[name].device)):  # an expanded one cannot be written
            live[name].copy_(saved[name])
