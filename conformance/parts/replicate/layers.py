"""The layers of a model. Through `apply_layer`, each maps (batch, WIDTH) to the same shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

WIDTH = 4


@dataclass(frozen=True)
class ForwardInfo:
    """The second input of a forward, `at`. It lets a block depend on the rank, the step and gradient sync."""

    rank: int
    step: int
    sync: bool = True
    fails: bool = False  # the forward is to raise


class _Layer(nn.Module):
    """A module, and how to apply it."""

    def __init__(self, inner: nn.Module, call: Callable[[Any, Tensor, ForwardInfo], Tensor]) -> None:
        super().__init__()
        self.inner = inner
        self.call = call

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        return self.call(self.inner, x, at)


def apply_layer(layer: nn.Module, call: Callable[..., Any], x: Tensor, at: ForwardInfo) -> Tensor:
    """`call` is the layer, or what wraps it."""
    match layer:
        case nn.Linear() | nn.LayerNorm() | nn.BatchNorm1d() | nn.SyncBatchNorm():
            return call(x)
        case nn.Conv1d():
            return call(x[:, None])[:, 0]
        case nn.Conv2d():
            return call(x.view(-1, 2, 2, 1))[:, :, :2, 0].flatten(1)
        case nn.MultiheadAttention():
            return call(x, x, x)[0]
        # The factor gives a sparse gradient values of its own. DDP divides them in place, and after a bare addition
        # they are the very tensor that still flows to the layers below.
        case nn.Embedding():
            return x + 2 * call(_tokens(x, at))
        case nn.EmbeddingBag():
            return x + 2 * call(_tokens(x, at)[:, None])
    return call(x, at)


def _parameters(**shapes: tuple[int, ...]) -> nn.Module:
    return nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})


def _tokens(x: Tensor, at: ForwardInfo) -> Tensor:
    return (torch.arange(len(x), device=x.device) // 2 * (at.rank + 1) + at.step) % 7


def _dropout(module: nn.Module, x: Tensor, at: ForwardInfo) -> Tensor:
    """With a mask of its own, so that nothing depends on who else draws random numbers."""
    if not module.training:
        return x
    kept = (torch.arange(x.numel(), device=x.device).view_as(x) + at.rank + at.step) % 3 > 0
    return x * kept * 1.5


class _FixedGradient(torch.autograd.Function):
    """Passes `x` through, and gives the parameter exactly the gradient stated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, param: Tensor, values: list[float]) -> Tensor:
        ctx.gradient = param.new_tensor(values)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.gradient, None


def _with_gradient(values: Callable[[torch.finfo, ForwardInfo], list[float]]) -> Callable[[], nn.Module]:
    """Builds a layer with one parameter of three elements, whose gradient is `values`."""

    def call(holder: Any, x: Tensor, at: ForwardInfo) -> Tensor:
        return _FixedGradient.apply(x, holder["p"], values(torch.finfo(holder["p"].dtype), at))

    return lambda: _Layer(_parameters(p=(3,)), call)


def _near_overflow(info: torch.finfo, at: ForwardInfo) -> list[float]:
    return [0.75 * info.max, -0.75 * info.max, 1.0 + at.rank]


def _near_underflow(info: torch.finfo, at: ForwardInfo) -> list[float]:
    return [info.smallest_normal * factor * (at.rank + 1) for factor in (1, 16, 256)]


def _not_finite_on_one_rank(info: torch.finfo, at: ForwardInfo) -> list[float]:
    if at.rank == at.step % 3:
        return [math.inf, math.nan, 1.0]
    return [1.0, 2.0, 3.0]


def _zero_on_every_other_rank(info: torch.finfo, at: ForwardInfo) -> list[float]:
    if (at.rank + at.step) % 2:
        return [0.0, 0.0, 0.0]
    return [1.0, 2.0, 3.0]


class _Buffers(nn.Module):
    """Buffers that each rank moves its own way: in place or by assignment, of several dtypes, saved or not."""

    table: Tensor
    total: Tensor
    calls: Tensor
    mask: Tensor
    grid: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(2**53 + 1))
        self.register_buffer("mask", torch.ones(WIDTH, dtype=torch.bool))
        self.register_buffer("absent", None)
        self.register_buffer("grid", torch.zeros(3, 2).t())

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        result = x * self.mask.clone() + self.table + self.total
        self.total = self.total + x.detach().mean().to(self.total.dtype)
        self.grid[0, 1:] += at.rank + 1
        self.calls += 2 * (at.rank + 1)
        self.mask[at.rank % WIDTH].logical_not_()
        return result


class _Constant(nn.Module):
    """A random buffer that never changes, as in random features."""

    projection: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("projection", torch.zeros(WIDTH, WIDTH))

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        return x @ self.projection


class _Codebook(_Constant):
    """It is updated through `.data`, which no version counter sees."""

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        result = x @ self.projection.clone()
        self.projection.data.mul_(0.5).add_(at.rank / 8)
        return result


class _Shuffled(nn.Module):
    """Every rank holds the same values, in an order of its own."""

    order: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("order", torch.arange(WIDTH))

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        result = x * (self.order + 1) / WIDTH
        self.order.copy_(self.order.roll(at.rank))
        return result


class _Growing(_Constant):
    """A cache that is None at first, and that each forward makes longer."""

    history: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("history", None, persistent=False)

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        row = x.detach()[:1].to(self.projection.dtype)
        if self.history is None:
            self.history = row.clone()
        else:
            self.history = torch.cat([self.history, row])
        return x + self.history.mean(0)


def _slices() -> nn.Module:
    """Two parameters in one storage. One name starts the other, as in a bidirectional RNN."""
    first, second = torch.empty(2 * WIDTH).chunk(2)
    holder = nn.ParameterDict({"w": first, "w_reverse": second})
    return _Layer(holder, lambda m, x, at: x * m["w"] + m["w_reverse"])


def _quantised() -> nn.Module:
    codes = nn.Parameter(torch.empty(WIDTH, dtype=torch.int8), requires_grad=False)
    return _Layer(nn.ParameterDict({"codes": codes}), lambda m, x, at: x * m["codes"] / 64)


def _unsaved() -> nn.Module:
    """It is left out of `state_dict()`, as a backbone is under an adapter."""

    def leave_out(module: nn.Module, saved: dict[str, Any], prefix: str, metadata: Any) -> None:
        del saved[f"{prefix}table"]

    holder = _parameters(table=(WIDTH,))
    holder.register_state_dict_post_hook(leave_out)
    return _Layer(holder, lambda m, x, at: x + m["table"])


_CUSTOM_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "dropout": lambda: _Layer(nn.Identity(), _dropout),
    "scalar": lambda: _Layer(_parameters(gain=(), empty=(0,)), lambda m, x, at: x * m["gain"] + m["empty"].sum()),
    "complex": lambda: _Layer(
        nn.ParameterDict({"z": torch.empty(WIDTH, dtype=torch.complex64)}),
        lambda m, x, at: (x.float() * m["z"] * (1 + 2j)).real.to(x.dtype),
    ),
    # Beyond DDP's first bucket of 1 MiB.
    "large": lambda: _Layer(_parameters(table=(70_000, WIDTH)), lambda m, x, at: x + m["table"][:: 70_000 // 5].sum(0)),
    # Beyond its later buckets of 25 MiB too. Every row gets a gradient, so a lost tail shows.
    "huge": lambda: _Layer(_parameters(table=(1_700_000, WIDTH)), lambda m, x, at: x + m["table"].mean(0)),
    # More than 64 parameters, which overflows a bit mask of those that were used.
    "many": lambda: _Layer(
        _parameters(**{f"p{n}": (WIDTH,) for n in range(70)}), lambda m, x, at: x * sum(m.values()) / 8
    ),
    "slices": _slices,
    "quantised": _quantised,
    "unsaved": _unsaved,
    "near-overflow": _with_gradient(_near_overflow),
    "near-underflow": _with_gradient(_near_underflow),
    "non-finite": _with_gradient(_not_finite_on_one_rank),
    "zero": _with_gradient(_zero_on_every_other_rank),
    "buffers": _Buffers,
    "constant": _Constant,
    "codebook": _Codebook,
    "shuffled": _Shuffled,
    "growing": _Growing,
}


def layer(kind: str) -> nn.Module:
    return _CUSTOM_LAYERS[kind]()


def subclassed(module: nn.Module) -> nn.Module:
    """As a user's subclass of a layer, which a test of the exact type or of its name overlooks."""
    module.__class__ = type("Derived", (type(module),), {})
    return module


# The source that builds each, by the value of `Block.kind`.
LAYERS = {
    "linear": "nn.Linear(4, 4)",
    "conv": "nn.Conv1d(1, 1, 3, padding=1)",
    "channels-last": "nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)",
    "attention": "nn.MultiheadAttention(4, 2)",
    "embedding": "nn.Embedding(7, 4)",
    "layer-norm": "nn.LayerNorm(4)",
    "sparse-embedding": "nn.Embedding(7, 4, sparse=True)",
    "sparse-bag": "nn.EmbeddingBag(7, 4, sparse=True)",
    "batch-norm": "nn.BatchNorm1d(4)",
    "sync-batch-norm": "nn.SyncBatchNorm(4)",  # needs an accelerator
    **{kind: f"layer({kind!r})" for kind in _CUSTOM_LAYERS},
}
