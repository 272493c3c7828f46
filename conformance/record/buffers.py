"""The probe at the buffers: which of them a forward updates, and what else live modules hold."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard

import torch
from torch import Tensor, nn

from conformance import _torch_private

from . import measuring
from .names import memory_of, unwrapped
from .summary import Summaries


class BufferProbe:
    """With `freezes`, each forward starts from the values that the first one found."""

    def __init__(self, freezes: bool) -> None:
        self._freezes = freezes
        self._first_values: dict[tuple[nn.Module, str], Tensor] = {}
        self._running: dict[tuple[nn.Module, str], str] = {}  # by owner and attribute, with the name in the model

    def before_forward(self, model: nn.Module) -> list[tuple[nn.Module, str, str, Tensor | None]]:
        """Returns what `after_forward` needs."""
        copies = []
        for path, owner in model.named_modules():
            for name, buffer in _torch_private.own_buffers(owner).items():
                if self._freezes and (owner, name) in self._first_values:
                    setattr(owner, name, self._first_values[owner, name].clone())
                if (owner, name) not in self._running and (buffer is None or _is_plain(buffer)):
                    value = None if buffer is None else buffer.detach().clone()
                    copies.append((owner, name, unwrapped(f"{path}.{name}".removeprefix(".")), value))
        return copies

    def after_forward(self, copies: list[tuple[nn.Module, str, str, Tensor | None]]) -> None:
        for owner, name, full_name, before in copies:
            after = getattr(owner, name, None)
            if not _is_plain(after) or (before is not None and _are_equal(before, after)):
                continue
            self._running[owner, name] = full_name
            if before is not None:
                self._first_values[owner, name] = before

    def running_floats(self) -> set[str]:
        return {name for name, buffer in self._running_buffers() if buffer.is_floating_point()}

    def running_among(self, listed: Mapping[str, Tensor], summaries: Summaries, trained: Iterable[str]) -> set[str]:
        """`weights()` has the user's own names, and may hold copies or averages of a buffer."""
        trained_endings = tuple(f".{unwrapped(name)}" for name in trained)
        running = set()
        for name, buffer in self._running_buffers():
            memory, digest = memory_of(buffer), measuring.digest(buffer)
            for key, tensor in listed.items():
                if tensor.shape != buffer.shape:
                    continue
                ending = f".{unwrapped(key)}"
                is_copy = summaries[key].digest == digest or ending.endswith(f".{name}")
                if memory_of(tensor) == memory or (is_copy and not ending.endswith(trained_endings)):
                    running.add(key)
        return running

    def _running_buffers(self) -> list[tuple[str, Tensor]]:
        found = []
        for (owner, name), full_name in self._running.items():
            if _is_plain(getattr(owner, name, None)):
                found.append((full_name, getattr(owner, name)))
        return found


def persistent_tensors(roots: Iterable[nn.Module], trained: set[Tensor]) -> dict[str, list[bytes]]:
    """Digests by name, such as those of a moving average. Modules may have a name in common."""
    found: dict[str, list[bytes]] = {}
    for root in roots:
        for path, owner in root.named_modules():
            tensors = dict(owner.named_parameters(recurse=False)) | _torch_private.persistent_buffers(owner)
            for name, tensor in tensors.items():
                if tensor is None or tensor in trained:
                    continue
                if measuring.has_values(tensor):
                    found.setdefault(unwrapped(f"{path}.{name}".removeprefix(".")), []).append(measuring.digest(tensor))
    return found


def _is_plain(buffer: object) -> TypeGuard[Tensor]:
    return type(buffer) is Tensor and buffer.layout == torch.strided and not _torch_private.is_traced(buffer)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.device != other.device:
        return False
    return torch.equal(one, other) or measuring.digest(one) == measuring.digest(other)  # NaN is not equal to itself
