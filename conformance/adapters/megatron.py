"""Megatron Core's `DistributedDataParallel` in the loop of `torch-ddp`, as Megatron's own optimizers need CUDA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from reference import Recipe

from . import torch_ddp
from ._optional import installed_by

with installed_by("pip install '.[megatron]'"):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig

if not torch.cuda.is_available():
    vars(torch.cuda)["current_device"] = lambda: "cpu"  # where it puts its buffers


class Trainer(torch_ddp.Trainer):
    def wrap(self, model: nn.Module, recipe: Recipe) -> Any:
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel()
        config = TransformerConfig(num_layers=1, num_attention_heads=1)  # required, though the wrapper reads neither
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
