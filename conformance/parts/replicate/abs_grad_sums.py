"""The sum of the absolute values that went into each of DDP's gradients. It bounds the round-off of any reduction."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from conformance.clauses.subject import Subject
from conformance.compare.closeness import widen
from conformance.compare.distances import widened_shape


class AbsGradSums:
    """The sums after each pass, in float64. Few are ever looked at, so those of a pass are kept in one flat tensor."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._watched: set[Tensor] = set()
        self._sums: dict[str, Tensor] = {}  # since the gradients were last cleared
        self._flat_views: dict[str, Tensor] = {}  # of the same memory
        self._layouts: list[dict[str, Tensor]] = []  # for each pass, tensors with the order and shapes of its row
        self._rows: list[Tensor] = []  # for each pass

    def watch(self, model: nn.Module) -> None:
        """Hooks the trainable parameters that are not hooked yet."""
        for name, param in model.named_parameters():
            if param.requires_grad and param not in self._watched:
                self._watched.add(param)
                total = torch.zeros(widened_shape(param), dtype=torch.float64, device=self._subject.device)
                self._sums[name] = total
                self._flat_views[name] = total.view(-1)
                param.register_hook(partial(_add_to, total, 1 / self._subject.world_size))

    def clear(self) -> None:
        """To be called whenever the gradients are cleared."""
        for total in self._sums.values():
            total.zero_()

    def end_pass(self) -> None:
        self._layouts.append(dict(self._sums))
        if self._sums:
            self._rows.append(torch.cat(list(self._flat_views.values())))
        else:
            self._rows.append(torch.zeros(0, dtype=torch.float64, device=self._subject.device))

    def average_over_ranks(self) -> None:
        """Collective, after the last pass. Each sum becomes the mean over the world."""
        if any(self._layouts):
            all_rows = torch.cat(self._rows)
            dist.all_reduce(all_rows)  # the hooks have divided already
            self._rows = list(all_rows.split([len(row) for row in self._rows]))

    def after_pass(self, step: int, name: str) -> Tensor:
        """Steps count from 1. A parameter that was not watched has a scalar zero."""
        layout = self._layouts[step - 1]
        row = self._rows[step - 1]
        if name not in layout:
            return row.new_zeros(())
        pieces = row.split([total.numel() for total in layout.values()])
        return pieces[list(layout).index(name)].view_as(layout[name])


def _add_to(total: Tensor, share: float, gradient: Tensor | None) -> None:
    """Leaves out what is not finite, and the gradients of sharded parameters."""
    if gradient is None or type(gradient) is not Tensor:
        return
    if gradient.is_sparse or gradient.is_complex():
        gradient = widen(gradient)
    total.add_(gradient.abs().nan_to_num_(nan=0.0, posinf=0.0), alpha=share)
