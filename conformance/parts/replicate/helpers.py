"""Small functions that the lines of a case call, besides PyTorch and the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance.clauses.subject import views_of_one_buffer

from .model import Model


class ReplicatedBlocks:
    """Replicates each block that has something to train, and not the root. It stands in for a replicated root."""

    def __init__(self, model: Model, replicate: Callable[[nn.Module], Any]) -> None:
        self.model = model
        for name in model.names:
            block = getattr(model, name)
            if any(param.requires_grad for param in block.parameters()):
                model.wrapped_blocks[name] = replicate(block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Any other method is called on every replicated block. If they lack it, so does this."""
        methods = [getattr(block, name) for block in self.model.wrapped_blocks.values()]

        def call_all(*args: Any) -> None:
            for method in methods:
                method(*args)

        return call_all

    def train(self, mode: bool) -> None:
        self.model.train(mode)
        for block in self.model.wrapped_blocks.values():
            block.train(mode)


@contextlib.contextmanager
def no_process_group() -> Iterator[None]:
    """As before `init_process_group`."""
    world = dist.group.WORLD
    dist.group.WORLD = None
    try:
        yield
    finally:
        dist.group.WORLD = world


def eager_backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Runs the graph as Dynamo captured it, which is the part of `torch.compile` that interferes with hooks.

    `backend="eager"` does the same, but imports all other backends first.
    """
    return graph.forward


def penalty(model: Model) -> Tensor:
    """Uses every parameter of the linear blocks, whether or not the forward did."""
    total = model.gain.float().mean()
    for layer in model.modules():
        if type(layer) is nn.Linear:
            for param in layer.parameters():
                if not isinstance(param, DTensor):
                    total = total + param.float().mean()
    return total.to(model.gain.dtype)


def flatten_gradients(model: nn.Module) -> None:
    """The dense gradients become views of a buffer that is the user's, and no bucket."""
    params = [param for param in model.parameters() if type(param.grad) is Tensor and not param.grad.is_sparse]
    views = views_of_one_buffer([param.grad for param in params])
    for param, view in zip(params, views, strict=True):
        param.grad = view
