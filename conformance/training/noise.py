"""Puts noise of the size of a rounding into any training, through torch's global hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from conformance.compare import tolerance


class Noise:
    """One float32 ulp on the weights before the forward, and one ulp of `precision` on the gradients.

    The weights need it because a gradient that is zero in theory is all round-off, and Adam makes a full step of that.
    """

    def __init__(self, seed: int, precision: torch.dtype) -> None:
        self._generator, self._precision = torch.Generator().manual_seed(seed), precision

    @contextmanager
    def step(self) -> Iterator[None]:
        weights: set[Tensor] = set()
        gradients: set[Tensor] = set()

        def on_gradient(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
            if gradient is None or parameter in gradients:
                return None
            gradients.add(parameter)
            return self._disturb(gradient.clone(), self._precision)

        def before_forward(module: nn.Module, _: Any) -> None:
            # With those of its children, some of which are never called.
            for parameter in () if torch.compiler.is_compiling() else module.parameters():
                if parameter.requires_grad and parameter not in weights and not nn.parameter.is_lazy(parameter):
                    weights.add(parameter)
                    self._disturb(parameter.data, torch.float32)
                    hooks.enter_context(parameter.register_hook(partial(on_gradient, parameter)))

        def before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            # The optimizer may hold shards or master copies, which no forward sees.
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if parameter.grad is not None and parameter not in gradients:
                    gradients.add(parameter)
                    self._disturb(parameter.grad.data, self._precision)

        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(before_forward))
            hooks.enter_context(register_optimizer_step_pre_hook(before_update))
            yield

    @torch.no_grad()
    def _disturb(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        values = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        # A wrapper may have freed the memory of a parameter that it gathers later.
        if not values.is_sparse and values.numel() and values.untyped_storage().nbytes():
            draws = torch.randn(values.shape, generator=self._generator).to(values.device)
            values.add_(draws * tolerance.noise(values, dtype))
        return tensor
