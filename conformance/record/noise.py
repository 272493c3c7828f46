"""Puts noise of the size of a rounding into a run. How far such runs stray is the measure of round-off."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from conformance import _torch_private
from conformance.compare import tolerance

from . import measuring
from .records import Precision

_PIECE = 1 << 20  # elements, so that a large tensor needs no copies of its size
_ACTIVATION_ULPS = 0.25  # enough to make an operator in 16 bits round otherwise


class RoundingNoise:
    """One float32 ulp on the weights before an update, and one ulp of each phase's precision on the gradients.

    The weights need it because a gradient that is zero in theory is all round-off, and Adam makes a full step of that.
    In 16 bits, the layers' outputs need it for the same reason. All ranks draw the same numbers for equal tensors.
    """

    def __init__(self, seed: int, precision: Precision) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._activations = torch.Generator().manual_seed(seed)  # apart, since ranks may differ in their layers
        self._precision = precision
        self._disturbed: set[Tensor] = set()

    def on_weights(self, weights: Iterable[Tensor]) -> None:
        self._disturbed.clear()
        for weight in weights:
            self._disturb(weight, "float32")

    def on_output(self, module: nn.Module, output: Any) -> Any:
        is_layer = next(module.children(), None) is None
        if self._precision.forward == "float32" or not is_layer or type(output) is not Tensor:
            return output
        if not output.is_floating_point() or not output.requires_grad or _torch_private.is_traced(output):
            return output
        size = _ACTIVATION_ULPS * torch.finfo(getattr(torch, self._precision.forward)).eps
        factors = 1 + size * torch.randn(output.shape, generator=self._activations)
        return (output * factors.to(output.device)).to(output.dtype)

    def on_gradient(self, parameter: Tensor) -> None:
        """Once in an update, before the gradient is first recorded."""
        if parameter.grad is not None and parameter not in self._disturbed:
            self._disturbed.add(parameter)
            self._disturb(parameter.grad, self._precision.gradient)

    def on_unseen_gradient(self, gradient: Tensor) -> Tensor:
        """A hook, for a loop that applies its gradients without an optimizer."""
        disturbed = gradient.clone()
        self._disturb(disturbed, self._precision.gradient)
        return disturbed

    def on_optimizer_input(self, parameters: Iterable[Tensor]) -> None:
        """After the gradients are recorded. An optimizer such as Muon rounds them to 16 bits itself."""
        for parameter in parameters:
            if parameter.grad is not None and self._precision.update != "float32":
                self._disturb(parameter.grad, self._precision.update)

    @torch.no_grad()
    def _disturb(self, tensor: Tensor, dtype: str) -> None:
        if not measuring.has_values(tensor):
            return
        values = measuring.local(tensor).data
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        if values.is_sparse or not values.is_floating_point() or values.numel() == 0:
            return
        pieces = values.view(-1).split(_PIECE) if values.is_contiguous() else [values]
        for piece in pieces:
            draws = torch.randn(piece.shape, generator=self._generator).to(piece.device)
            piece.add_(draws * tolerance.noise(piece, getattr(torch, dtype)))
