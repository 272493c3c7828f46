"""The sum of the absolute values that went into each of the judge's gradients. It bounds any reduction's round-off."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from conformance.clauses.subject import Subject
from conformance.compare.closeness import widen


class Masses:
    """All masses of a pass are kept in one row, since few are ever looked at."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._watched: set[Tensor] = set()
        self._sums: dict[str, Tensor] = {}
        self._flat: dict[str, Tensor] = {}  # the same memory
        self._passes: list[tuple[dict[str, Tensor], Tensor]] = []

    def watch(self, model: nn.Module) -> None:
        for name, param in model.named_parameters():
            if param.requires_grad and param not in self._watched:
                self._watched.add(param)
                shape = (*param.shape, 2) if param.is_complex() else param.shape
                mass = self._sums[name] = torch.zeros(shape, dtype=torch.float64, device=self._subject.device)
                self._flat[name] = mass.view(-1)
                param.register_hook(partial(_add_to, mass, 1 / self._subject.world_size))

    def clear(self) -> None:
        for mass in self._sums.values():
            mass.zero_()

    def end_pass(self) -> None:
        pieces = list(self._flat.values()) or [torch.zeros(0, dtype=torch.float64, device=self._subject.device)]
        self._passes.append((dict(self._sums), torch.cat(pieces)))

    def share(self) -> None:
        """Collective. Each mass becomes the mean over the world."""
        if any(sums for sums, _ in self._passes):
            whole = torch.cat([row for _, row in self._passes])
            dist.all_reduce(whole)
            rows = whole.split([len(row) for _, row in self._passes])
            self._passes = [(sums, row) for (sums, _), row in zip(self._passes, rows, strict=True)]

    def of(self, step: int, name: str) -> Tensor:
        """After the pass with this number, counted from 1."""
        sums, row = self._passes[step - 1]
        if name not in sums:
            return row.new_zeros(())
        pieces = row.split([mass.numel() for mass in sums.values()])
        return pieces[list(sums).index(name)].view_as(sums[name])


def _add_to(mass: Tensor, share: float, gradient: Tensor | None) -> None:
    if gradient is not None and type(gradient) is Tensor:
        real = widen(gradient) if gradient.is_sparse or gradient.is_complex() else gradient
        mass.add_(real.abs().nan_to_num_(nan=0.0, posinf=0.0), alpha=share)
