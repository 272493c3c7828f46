"""A copy of a trainer's state, so that a load that fails midway, or on another rank, can be taken back."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_private
from ..named import NamedOptimizer
from ..portable import copy_data
from . import buffers, generators


class Backup:
    """Large tensors are copied to the CPU. `shared` are the objects that a state may refer to, and does not own."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: NamedOptimizer,
        parts: Mapping[str, Any],
        device: torch.device,
        shared: list[Any],
    ) -> None:
        self._model, self._device = model, device
        self._generators = generators.states(model, device)
        self._tables: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._states: list[tuple[Any, Any]] = []
        self._keep_model(parts["model"], shared)
        self._keep_optimizer(optimizer)
        for name, part in parts.items():
            if name not in ("model", "optimizer"):
                self._keep_tables([getattr(part, "__dict__", {})])  # a load may add attributes
                self._states.append((part, copy_data(part.state_dict(), shared)))

    @torch.no_grad()
    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for part, state in self._states:
            part.load_state_dict(state)
        for tensor, value in self._tensors:
            if not _is_unchanged(tensor, value):
                tensor.copy_(value)
        generators.restore(self._generators, self._model, self._device)

    def _keep_model(self, part: Any, shared: list[Any]) -> None:
        for module in self._model.modules():
            self._keep_tables(_torch_private.buffer_tables(module))
        self._keep_tensors(buffers.transient(self._model).values())
        registered: dict[str, Tensor] = dict(self._model.named_parameters(remove_duplicate=False))
        registered |= dict(self._model.named_buffers(remove_duplicate=False))
        state = part.state_dict()
        for name, value in state.items():
            if name in registered and isinstance(value, Tensor):
                state[name] = value.to("cpu", copy=True)
            else:
                state[name] = copy_data(value, shared)
        self._states.append((part, state))

    def _keep_optimizer(self, optimizer: NamedOptimizer) -> None:
        """A load writes tensors in place, and replaces every other value."""
        self._keep_tables([optimizer.state, *optimizer.param_groups])
        for state in optimizer.state.values():
            self._keep_tensors(state.values())

    def _keep_tables(self, tables: Iterable[Any]) -> None:
        for table in tables:
            self._tables.append((table, copy.copy(table)))

    def _keep_tensors(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor) and not value.is_sparse:
                self._tensors.append((value, value.detach().to("cpu", copy=True)))


def _is_unchanged(tensor: Tensor, value: Tensor) -> bool:
    """An expanded tensor cannot be written, and then no load has written it."""
    return torch.equal(tensor.cpu(), value)
