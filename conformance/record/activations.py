"""The probe that looks inside the model: each module's input and output, and the gradients at both."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance._torch_private import is_in_backward, tree_leaves
from conformance.compare.gathering import whole

from .names import unwrapped
from .records import INPUT, INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Activation, Update


class ActivationProbe:
    """Sums over rows and positions are the same however those are shared out, and in whatever order they come."""

    def __init__(self, update: Update, measuring: Callable[[], Any]) -> None:
        self._activations, self._classes, self._measuring = update.activations, update.module_classes, measuring
        self._names: dict[nn.Module, str] = {}

    def learn_names(self, model: nn.Module) -> None:
        """A wrapper has the name of the module that it holds, and that one is traced."""
        by_name = {unwrapped(name) or "the model": module for name, module in model.named_modules()}
        for name, module in by_name.items():
            if module not in self._names and name not in self._names.values():
                self._names[module] = name
                self._classes[name] = type(module).__name__

    def call(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Any:
        name = self._names.get(module)
        if name is None or not torch.is_grad_enabled() or is_in_backward():
            return forward(module, *args, **kwargs)  # a backward repeats the forward of a checkpointed block
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim]
        if inputs:
            self._add(name, INPUT, inputs[0])
        if args and isinstance(args[0], Tensor) and args[0].requires_grad and not args[0].is_leaf:
            own_input = args[0].view_as(args[0])  # its gradient is this module's alone, without a residual's
            own_input.register_hook(partial(self._add, name, INPUT_GRADIENT))
            args = (own_input, *args[1:])
        result = forward(module, *args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.ndim]
        if outputs:
            self._add(name, OUTPUT, outputs[0])
            if outputs[0].requires_grad:
                outputs[0].register_hook(partial(self._add, name, OUTPUT_GRADIENT))
        return result

    def _add(self, name: str, side: str, tensor: Tensor | None) -> None:
        if tensor is None or tensor.is_complex() or tensor.layout != torch.strided or tensor.numel() == 0:
            return
        with self._measuring():
            values = tensor.detach()
            if isinstance(values, DTensor):
                values = whole(values)
            width = values.shape[-1] if values.ndim > 1 else 1
            values = values.reshape(-1, width).double().cpu()
            new = Activation(values.sum(0).numpy(), values.square().sum().item(), len(values))
        known = self._activations.setdefault((name, side), new)
        if known is not new and known.sums.shape == new.sums.shape:
            self._activations[name, side] = known + new
