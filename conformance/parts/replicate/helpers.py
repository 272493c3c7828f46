"""What the lines of a transcript call, besides PyTorch and the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance.clauses.subject import views_of_one_buffer

from .model import Model

COMM_HOOKS = ("maximum", "local", "new-tensor", "by-gradient", "new-buffer")


def comm_hook(kind: str, oddities: list[str], group: Any = None) -> Callable[..., Any]:
    """None depends on how the gradients are cut into buckets, and only "mean" gives the mean.

    A bucket need offer only `buffer`. Whatever more it offers must make sense, or that goes into `oddities`.
    """
    indices: set[int] = set()

    def examine(bucket: dist.GradBucket) -> None:
        if hasattr(bucket, "index") and hasattr(bucket, "is_last"):
            oddities.extend(["an index came twice, or no bucket was the last"] * (bucket.index() in indices))
            indices.clear() if bucket.is_last() else indices.add(bucket.index())
        if hasattr(bucket, "parameters") and not bucket.buffer().is_sparse:
            sizes = sum(
                param.numel() * (1 + (param.is_complex() > bucket.buffer().is_complex()))
                for param in bucket.parameters()
            )
            oddities.extend(["a bucket's parameters are not those of its buffer"] * (sizes != bucket.buffer().numel()))

    def reduced(tensor: Tensor, operation: Any) -> torch.futures.Future[Tensor]:
        return dist.all_reduce(tensor, operation, group, async_op=True).get_future().then(lambda done: done.value()[0])

    def hook(state: list[int], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        state.append(bucket.buffer().numel())
        examine(bucket)
        if kind in ("local", "by-gradient"):
            # If it has `gradients`, they are views of that.
            for piece in bucket.gradients() if kind != "local" and hasattr(bucket, "gradients") else [bucket.buffer()]:
                piece.mul_(0.5)
            done: torch.futures.Future[Tensor] = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done
        if kind == "mean":
            return reduced(bucket.buffer().div_(dist.get_world_size(group)), dist.ReduceOp.SUM)
        tensor = bucket.buffer() if kind == "maximum" else -bucket.buffer()
        if kind == "new-buffer" and hasattr(bucket, "set_buffer"):  # as PyTorch's wrappers for compression do
            bucket.set_buffer(tensor)
        return reduced(tensor, dist.ReduceOp.MAX)

    return hook


class EachApart:
    """Replicates each block that has something to train. The root stays plain."""

    def __init__(self, model: Model, replicate: Callable[[nn.Module], Any]) -> None:
        self.model = model
        for name in model.names:
            if any(param.requires_grad for param in getattr(model, name).parameters()):
                model.routes[name] = replicate(getattr(model, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        methods = [getattr(block, method) for block in self.model.routes.values()]
        return lambda *args: [one(*args) for one in methods]

    def train(self, mode: bool) -> None:
        for one in (self.model, *self.model.routes.values()):
            one.train(mode)


@contextlib.contextmanager
def no_process_group() -> Iterator[None]:
    """As before `init_process_group`."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


def as_captured(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Dynamo's capture is what interferes with hooks. To name its eager backend would import all of the others."""
    return graph.forward


def penalty(model: Model) -> Tensor:
    """Uses every parameter of the linear blocks, whether or not the forward did."""
    layers = (layer for layer in model.modules() if type(layer) is nn.Linear)
    params = (param for layer in layers for param in layer.parameters() if not isinstance(param, DTensor))
    return sum((param.float().mean() for param in params), model.gain.float().mean()).to(model.gain.dtype)


def flatten_gradients(model: nn.Module) -> None:
    """The dense gradients become views of a buffer that is the user's, and no bucket."""
    params = [param for param in model.parameters() if type(param.grad) is Tensor and not param.grad.is_sparse]
    for param, piece in zip(params, views_of_one_buffer([param.grad for param in params]), strict=True):
        param.grad = piece


def outline(model: nn.Module) -> dict[str, Any]:
    return {
        "state_dict keys": list(model.state_dict()),
        "parameters": [(name, param.requires_grad) for name, param in model.named_parameters()],
        "buffers": [name for name, _ in model.named_buffers()],
        "modules": [(name, module.training) for name, module in model.named_modules()],
    }
