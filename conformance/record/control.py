"""Turns off what makes a result depend on how the batch is split: dropout, batch statistics and lower precisions."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from conformance import _torch_private

from .hooks import Hooks

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_LONG_SUM = 4096  # elements, from which the error of a sum in float32 exceeds a few roundings
_ATTENTION_DROPOUT = 4  # its position among the arguments


class Control:
    """`arranged` collects the words for what was really met and changed."""

    def __init__(self, arranged: set[str], keeps_autocast: bool) -> None:
        self._arranged, self._keeps_autocast = arranged, keeps_autocast

    def install(self, hooks: Hooks, device_type: str) -> None:
        kernels: dict[str, Callable[..., Any]] = {}
        for name in _DROPOUTS:
            kernels[name] = kernels[f"{name}_"] = self._dropout
        hooks.wrap_kernels("CompositeImplicitAutograd", kernels)
        hooks.wrap_kernels("CPU", {"linalg_vector_norm": self._norm, "dot": self._dot})
        if device_type != "cpu":  # on the CPU, attention calls the dropout above
            hooks.wrap(nn.functional, "scaled_dot_product_attention", self._attention)
        hooks.wrap(_torch_private.BatchNorm, "forward", self._batch_norm_layer)
        hooks.wrap(nn.SyncBatchNorm, "forward", self._batch_norm_layer)
        hooks.wrap(torch, "batch_norm", self._batch_norm)
        if not self._keeps_autocast:
            hooks.wrap(torch, "set_autocast_enabled", self._autocast)
        hooks.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would pass these hooks by
        self._restore_tf32_at_the_end(hooks)

    def _dropout(self, kernel: Callable[..., Any], tensor: Tensor, probability: float, is_training: bool) -> Tensor:
        if is_training and probability > 0:
            self._arranged.add("dropout is off")
        return tensor

    def _norm(self, kernel: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """On the CPU, the norm of 10 million elements is off by 0.04%, and that of two shards by half as much."""
        if not self._is_long_sum(tensor) or kwargs.get("dtype") not in (None, torch.float32):
            return kernel(tensor, *args, **kwargs)
        return kernel(tensor, *args, **kwargs | {"dtype": torch.float64}).float()

    def _dot(self, kernel: Callable[..., Any], one: Tensor, other: Tensor) -> Tensor:
        if other.dtype != torch.float32 or not self._is_long_sum(one):
            return kernel(one, other)
        return kernel(one.double(), other.double()).float()

    def _is_long_sum(self, tensor: Tensor) -> bool:
        if tensor.dtype != torch.float32 or tensor.numel() < _LONG_SUM:
            return False
        self._arranged.add("norms are summed in float64")
        return True

    def _attention(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > _ATTENTION_DROPOUT:
            return original(*args[:_ATTENTION_DROPOUT], 0.0, *args[_ATTENTION_DROPOUT + 1 :], **kwargs)
        return original(*args, **kwargs | {"dropout_p": 0.0})

    def _batch_norm_layer(self, original: Callable[..., Any], layer: nn.Module, tensor: Tensor) -> Tensor:
        """In evaluation mode it does not count its batches either."""
        was_training, layer.training = layer.training, False
        if was_training:
            self._arranged.add("batch normalisation uses its running statistics")
        try:
            return original(layer, tensor)
        finally:
            layer.training = was_training

    def _batch_norm(
        self, original: Callable[..., Any], tensor: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
    ) -> Tensor:
        uses_batch, *others = rest
        if uses_batch:
            self._arranged.add("batch normalisation uses its running statistics")
        if mean is None:
            like = tensor if weight is None else weight
            mean, variance = like.new_zeros(tensor.shape[1]), like.new_ones(tensor.shape[1])
        return original(tensor, weight, bias, mean, variance, False, *others)

    def _autocast(self, original: Callable[..., Any], *args: Any) -> None:
        *device, is_enabled = args
        if is_enabled:
            self._arranged.add("autocast is off")
        original(*device, False)

    def turn_tf32_off(self) -> None:
        """Before each forward, since the user's code may turn it on at any time."""
        if any(backend.fp32_precision in ("tf32", "bf16") for backend in _matmul_backends()):
            self._arranged.add("TF32 is off")
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        for backend in _backends():
            backend.fp32_precision = "ieee"

    def _restore_tf32_at_the_end(self, hooks: Hooks) -> None:
        """A later run in this process must find what the user's imports have set."""
        for backend in _backends():
            hooks.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with contextlib.suppress(RuntimeError):  # torch refuses the older getters once the newer setters were used
            hooks.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            hooks.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)


def _matmul_backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul]


def _backends() -> list[Any]:
    backends: Any = torch.backends
    return [*_matmul_backends(), backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.conv, backends.mkldnn.rnn]
