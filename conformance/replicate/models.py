"""Builds the model that a case describes. Every block maps (batch, WIDTH) to the same shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import Inapplicable
from ..subject import Subject
from .cases import Block, Training

WIDTH = 4


@dataclass(frozen=True)
class Moment:
    """Where a forward happens, so that blocks can depend on it."""

    rank: int
    step: int
    sync: bool = True


USAGE: dict[str, Callable[[Moment], bool]] = {
    "always": lambda at: True,
    "never": lambda at: False,
    "rank-0": lambda at: at.rank == 0,
    "other-ranks": lambda at: at.rank != 0,
    "first-step": lambda at: at.step == 1,
    "later-steps": lambda at: at.step > 1,
    "in-turn": lambda at: (at.rank + at.step) % 2 == 0,
    "unsynced": lambda at: not at.sync,
    "unsynced-on-rank-1": lambda at: not at.sync and at.rank == 1,
}


class _Layer(nn.Module):
    """A module, and how to apply it."""

    def __init__(self, inner: nn.Module, call: Callable[[Any, Tensor, Moment], Tensor] = lambda m, x, at: m(x)) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: Tensor, at: Moment) -> Tensor:
        return self.call(self.inner, x, at)


def _holding(**shapes: tuple[int, ...]) -> nn.Module:
    return nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})


def _tokens(x: Tensor, at: Moment) -> Tensor:
    return (torch.arange(len(x), device=x.device) // 2 * (at.rank + 1) + at.step) % 7


def _dropout(module: nn.Module, x: Tensor, at: Moment) -> Tensor:
    """With a mask of its own, so that nothing depends on who else draws random numbers."""
    kept = (torch.arange(x.numel(), device=x.device).view_as(x) + at.rank + at.step) % 3 > 0
    return x * kept * 1.5 if module.training else x


class _Prescribed(torch.autograd.Function):
    """Passes `x` through, and gives the parameter exactly the gradient stated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, param: Tensor, values: list[float]) -> Tensor:
        ctx.gradient = param.new_tensor(values)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.gradient, None


def _extreme(values: Callable[[torch.finfo, Moment], list[float]]) -> Callable[[], nn.Module]:
    def call(holder: Any, x: Tensor, at: Moment) -> Tensor:
        return _Prescribed.apply(x, holder["p"], values(torch.finfo(holder["p"].dtype), at))

    return lambda: _Layer(_holding(p=(3,)), call)


class _Buffers(nn.Module):
    """Buffers that each rank moves its own way: in place or by assignment, of several dtypes, saved or not."""

    table: Tensor
    total: Tensor
    calls: Tensor
    mask: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(2**53 + 1))
        self.register_buffer("mask", torch.ones(WIDTH, dtype=torch.bool))
        self.register_buffer("absent", None)

    def forward(self, x: Tensor, at: Moment) -> Tensor:
        result = x * self.mask.clone() + self.table + self.total
        self.total = self.total + x.detach().mean().to(self.total.dtype)
        self.calls += 2 * (at.rank + 1)
        self.mask[at.rank % WIDTH].logical_not_()
        return result


class _Constant(nn.Module):
    """A random buffer that never changes, as in random features."""

    projection: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("projection", torch.zeros(WIDTH, WIDTH))

    def forward(self, x: Tensor, at: Moment) -> Tensor:
        return x @ self.projection


def _slices() -> nn.Module:
    holder = nn.ParameterDict(dict(zip("qk", torch.empty(2 * WIDTH).chunk(2), strict=True)))
    return _Layer(holder, lambda m, x, at: x * m["q"] + m["k"])


def _quantised() -> nn.Module:
    codes = nn.Parameter(torch.empty(WIDTH, dtype=torch.int8), requires_grad=False)
    return _Layer(nn.ParameterDict({"codes": codes}), lambda m, x, at: x * m["codes"] / 64)


def _unsaved() -> nn.Module:
    """It is left out of `state_dict()`, as a backbone is under an adapter."""

    def leave_out(module: nn.Module, saved: dict[str, Any], prefix: str, metadata: Any) -> None:
        del saved[f"{prefix}table"]

    holder = _holding(table=(WIDTH,))
    holder.register_state_dict_post_hook(leave_out)
    return _Layer(holder, lambda m, x, at: x + m["table"])


def _channels_last() -> nn.Module:
    convolution = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return _Layer(convolution, lambda m, x, at: m(x.view(-1, 2, 2, 1))[:, :, :2, 0].flatten(1))


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "linear": lambda: _Layer(nn.Linear(WIDTH, WIDTH)),
    "conv": lambda: _Layer(nn.Conv1d(1, 1, 3, padding=1), lambda m, x, at: m(x[:, None])[:, 0]),
    "channels-last": _channels_last,
    "attention": lambda: _Layer(nn.MultiheadAttention(WIDTH, 2), lambda m, x, at: m(x, x, x)[0]),
    "embedding": lambda: _Layer(nn.Embedding(7, WIDTH), lambda m, x, at: x + m(_tokens(x, at))),
    "layer-norm": lambda: _Layer(nn.LayerNorm(WIDTH)),
    "dropout": lambda: _Layer(nn.Identity(), _dropout),
    "scalar": lambda: _Layer(_holding(gain=(), empty=(0,)), lambda m, x, at: x * m["gain"] + m["empty"].sum()),
    "complex": lambda: _Layer(
        nn.ParameterDict({"z": torch.empty(WIDTH, dtype=torch.complex64)}),
        lambda m, x, at: (x.float() * m["z"] * (1 + 2j)).real.to(x.dtype),
    ),
    # Beyond DDP's first bucket of 1 MiB.
    "large": lambda: _Layer(_holding(table=(70_000, WIDTH)), lambda m, x, at: x + m["table"][:: 70_000 // 5].sum(0)),
    # Beyond its later buckets of 25 MiB too. Every row gets a gradient, so a lost tail shows.
    "huge": lambda: _Layer(_holding(table=(1_700_000, WIDTH)), lambda m, x, at: x + m["table"].mean(0)),
    "many": lambda: _Layer(
        _holding(**{f"p{n}": (WIDTH,) for n in range(40)}), lambda m, x, at: x * sum(m.values()) / 6
    ),
    "slices": _slices,
    "quantised": _quantised,
    "unsaved": _unsaved,
    "near-overflow": _extreme(lambda info, at: [0.75 * info.max, -0.75 * info.max, 1.0 + at.rank]),
    "near-underflow": _extreme(lambda info, at: [info.smallest_normal * n * (at.rank + 1) for n in (1, 16, 256)]),
    "non-finite": _extreme(lambda _, at: [math.inf, math.nan, 1.0] if at.rank == at.step % 3 else [1.0, 2.0, 3.0]),
    "zero": _extreme(lambda _, at: [0.0, 0.0, 0.0] if (at.rank + at.step) % 2 else [1.0, 2.0, 3.0]),
    # The factor gives the sparse gradient values of its own. DDP divides them in place, and after a bare addition
    # they are the very tensor that still flows to the layers below.
    "sparse-embedding": lambda: _Layer(nn.Embedding(7, WIDTH, sparse=True), lambda m, x, at: x + 2 * m(_tokens(x, at))),
    "sparse-bag": lambda: _Layer(
        nn.EmbeddingBag(7, WIDTH, sparse=True), lambda m, x, at: x + 2 * m(_tokens(x, at)[:, None])
    ),
    "batch-norm": lambda: _Layer(nn.BatchNorm1d(WIDTH)),
    "sync-batch-norm": lambda: _Layer(nn.SyncBatchNorm(WIDTH)),  # needs an accelerator
    "buffers": _Buffers,
    "constant": _Constant,
}


class _Nest(nn.Module):
    """It repeats the root's names, so that one parameter's name ends in another's, to expose matching by suffix."""

    def __init__(self, child: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict({"b1": child})

    def forward(self, x: Tensor, at: Moment) -> Tensor:
        return self.blocks["b1"](x, at)


class Model(nn.Module):
    """The blocks in a row. The root has a parameter of its own, so that some gradient always flows."""

    def __init__(self, case: Training) -> None:
        super().__init__()
        self.specs = case.blocks
        self.routes: dict[str, Any] = {}  # what to call in place of a block, which keeps its parameters' names
        self.gain = nn.Parameter(torch.empty(WIDTH, dtype=getattr(torch, case.dtype)))
        layers: list[nn.Module] = []
        for index, spec in enumerate(case.blocks):
            earlier = [layers[at] for at in range(index) if case.blocks[at].kind == spec.kind]
            layers.append(_layer(spec, getattr(torch, spec.dtype or case.dtype), earlier[-1] if earlier else None))
        for spec, layer in zip(case.blocks, layers, strict=True):
            for param in list(layer.parameters())[: {"": 0, "first": 1, "all": None}[spec.frozen]]:
                param.requires_grad_(False)
        # One block's name starts another's (b1, b10), to expose matching by prefix.
        self.blocks = nn.ModuleDict(
            {f"b1{'0' * at}": _nested(layers[at], case.blocks[at].depth) for at in range(len(layers))}
        )

    def forward(self, x: Tensor, at: Moment) -> Tensor:
        x = x.to(self.gain.dtype) * self.gain
        for spec, (name, block) in zip(self.specs, self.blocks.items(), strict=True):
            if USAGE[spec.used](at):
                floats = (t for t in (*block.parameters(), *block.buffers()) if t.is_floating_point())
                inner = x.to(next(floats, x).dtype)
                call = self.routes.get(name, block)
                if spec.checkpointed:
                    inner = checkpoint(call, inner, at, use_reentrant=spec.checkpointed == "reentrant")
                else:
                    inner = call(inner, at)
                x = x + inner.tanh().to(x.dtype)
        return x

    def marked(self, flag: str) -> list[nn.Module]:
        return [block for spec, block in zip(self.specs, self.blocks.values(), strict=True) if getattr(spec, flag)]


def _layer(spec: Block, dtype: torch.dtype, earlier: nn.Module | None) -> nn.Module:
    if spec.tied == "module" and earlier is not None:
        return earlier
    layer = LAYERS[spec.kind]()
    if spec.kind != "complex":
        layer.to(dtype)
    weight = getattr(getattr(earlier, "inner", None), "weight", None)
    if spec.tied == "weight" and weight is not None:
        if weight.dtype != dtype:
            raise Inapplicable("tied weights of different dtypes")
        layer.inner.weight = weight  # type: ignore[union-attr]
    return layer


def _nested(layer: nn.Module, depth: int) -> nn.Module:
    return _nested(_Nest(layer), depth - 1) if depth else layer


@torch.no_grad()
def fill(subject: Subject, module: nn.Module, *seed: object, buffers_seed: object = None) -> None:
    """Give the parameters, and the floating-point buffers, values that depend on the seed."""
    for name, param in module.named_parameters():
        shape = param.shape if param.numel() < 1000 else param.shape[-1:]  # a large one repeats one row
        if param.dtype == torch.int8:
            param.copy_(subject.random(shape, torch.float32, name, *seed).tanh() * 100)
        else:
            param.copy_(subject.random(shape, param.dtype, name, *seed) / 2)
    for name, buffer in module.named_buffers():
        if buffer.is_floating_point():
            buffer.copy_(subject.random(buffer.shape, buffer.dtype, name, *seed, buffers_seed).abs())


def batch(subject: Subject, case: Training, at: Moment, forward: int = 0) -> Tensor:
    """Ranks have different numbers of rows, which must not weight the mean."""
    return subject.random((3 + at.rank % 2, WIDTH), torch.float32, case.seed, at.rank, at.step, forward)


def loss(output: Tensor, case: Training) -> Tensor:
    wide = output.double()
    return (wide + wide.square() / 4).mean() * case.scale
