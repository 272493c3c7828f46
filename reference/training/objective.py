"""The module that the trainer replicates: the weighted loss of a micro-batch."""

from typing import Any

import torch
from torch import Tensor, nn

from .recipe import Recipe


class Objective(nn.Module):
    """Replicating this, and not the model, lets a rank take part in the reduction without running the model.

    A rank does so when its micro-batch has no items, and when its loss has failed. That error waits in `error` until
    the reduction is over, since the other ranks would hang in it.
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model, recipe
        self.error: Exception | None = None
        self.parameter_ids = set(map(id, model.parameters()))
        self.sparse_layers = [layer for layer in model.modules() if _has_sparse_gradient(layer)]
        # DDP reduces only once a gradient arrives, so every forward uses `anchor`. It also warns of the cost of
        # find_unused_parameters if it finds none, so no forward uses `spare`.
        self.anchor = nn.Parameter(torch.zeros((), device=recipe.device))
        self.spare = nn.Parameter(torch.zeros(0, device=recipe.device))

    def forward(self, batch: Any, weight: float) -> Tensor:
        nothing = self.anchor * 0
        if weight == 0 or self.error is not None:  # the loss of no items may be NaN, which no weight of 0 would undo
            return nothing
        try:
            return self._loss(batch) * weight + nothing
        except Exception as error:
            self.error = error
            return nothing

    def take_error(self) -> Exception | None:
        error, self.error = self.error, None
        return error

    def start_gradients(self) -> None:
        """Clears them. DDP raises on a rank that has no gradient for a sparse layer, so those start as empty ones."""
        self.zero_grad()
        for layer in self.sparse_layers:
            weight = layer.get_parameter("weight")
            if weight.requires_grad:
                weight.grad = _without_rows(weight)

    def drop_empty_gradients(self) -> None:
        """A sparse layer that no rank used is then skipped, like any other."""
        for layer in self.sparse_layers:
            weight = layer.get_parameter("weight")
            if weight.grad is not None and weight.grad.is_sparse and len(weight.grad.coalesce().values()) == 0:
                weight.grad = None

    def _loss(self, batch: Any) -> Tensor:
        dtype = getattr(torch, self.recipe.precision)
        with torch.autocast(self.anchor.device.type, dtype, enabled=dtype != torch.float32):
            loss = self.recipe.loss(self.model, batch)
        if not isinstance(loss, Tensor) or not (loss.is_floating_point() and loss.numel() == 1):
            raise ValueError(f"the loss is {_describe(loss)}: return its mean, as a tensor of one real number")
        if not _reaches(loss, self.parameter_ids):
            raise RuntimeError(
                "the loss has no gradient for any parameter of the model, so it would train nothing: look for "
                "detach(), item(), no_grad() and frozen layers, and use the model that the loss is given"
            )
        return loss.to(torch.promote_types(loss.dtype, torch.float32))  # the loss scale would overflow 16 bits


def _reaches(loss: Tensor, parameter_ids: set[int]) -> bool:
    """`requires_grad` does not tell, since it can be set on a loss that was cut off. The search ends at the first."""
    if id(loss) in parameter_ids:
        return loss.requires_grad
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if id(getattr(node, "variable", None)) in parameter_ids:
            return True
        for following, _ in node.next_functions:
            waiting.append(following)
    return False


def _has_sparse_gradient(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse


def _without_rows(weight: Tensor) -> Tensor:
    indices = torch.zeros(1, 0, dtype=torch.int64, device=weight.device)
    return torch.sparse_coo_tensor(indices, weight.new_zeros(0, weight.shape[1]), weight.shape, check_invariants=False)


def _describe(loss: Any) -> str:
    if isinstance(loss, Tensor):
        return f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
    return f"a {type(loss).__name__}"
