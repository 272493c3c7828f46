"""Megatron Core's `DistributedDataParallel` in the loop of `torch-ddp`, as Megatron's own optimizers need CUDA."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import nn

from reference import Recipe

from . import torch_ddp
from ._optional import installed_by

with installed_by("pip install '.[megatron]'"):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig


def _buffers_on(device: torch.device) -> AbstractContextManager[Any]:
    """The wrapper puts its gradient buffers on the current CUDA device, wherever the model is."""
    if device.type == "cuda":
        return nullcontext()
    return mock.patch.object(torch.cuda, "current_device", return_value=device)


class Trainer(torch_ddp.Trainer):
    def wrap(self, model: nn.Module, recipe: Recipe) -> Any:
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel()
        config = TransformerConfig(num_layers=1, num_attention_heads=1)  # required, though the wrapper reads neither
        with _buffers_on(torch.device(recipe.device)):
            wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
        wrapped.broadcast_params()
        return wrapped

    def backward(self, batches: Sequence[Any]) -> None:
        self.wrapped.zero_grad_buffer()
        super().backward(batches)
        self.wrapped.finish_grad_sync()
        for param in self.model.parameters():  # as its optimizers do
            param.grad = getattr(param, "main_grad", None)


make_trainer = Trainer
