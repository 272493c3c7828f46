"""The models of the part: from token ids to logits, with sizes that no number of ranks divides."""

from typing import Any

import torch
from torch import Tensor, nn

from conformance.clauses.subject import normal

from .cases import Job

VOCABULARY, WIDTH, LENGTH = 11, 5, 3
SKIP, USE, ZERO = range(3)  # what a row does with a branch; ZERO uses it with a gradient of zero
FROZEN = ("first.weight", "second.bias")
RUNNING_BUFFERS = (  # those that a forward updates
    "modal.norm.running_mean",
    "modal.norm.running_var",
    "modal.norm.num_batches_tracked",
    "running.running_mean",
    "running.num_batches_tracked",
)
_MOST_STEPS = 32
_WIDE_ROWS = 53_003  # just beyond DDP's first bucket of 1 MiB


class _AddToGradient(torch.autograd.Function):
    """Passes a parameter through, and adds to its gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, extra: Tensor) -> Tensor:
        ctx.extra = extra
        return parameter.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + ctx.extra.to(gradient.dtype), None


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 1, batch_first=True)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden)
        return hidden + self.attend(normed, normed, normed)[0]


class _Wide(nn.Module):
    """Its gradient is not zero at both ends, so that it shows if the start or the end of a bucket is lost."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(_WIDE_ROWS, WIDTH))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.table[:: (_WIDE_ROWS - 1) // 2].sum(0)


class _ModeDependent(nn.Module):
    """Dropout and batch normalisation, which show the model's mode and yet do not depend on the split.

    The dropout drops everything, and the statistics are those of a constant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dropout, self.norm = nn.Dropout(1.0), nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, hidden: Tensor, constant: Tensor) -> Tensor:
        return hidden + self.dropout(hidden) + self.norm(constant) / 4


class _RunningBuffers(nn.Module):
    """Buffers that a forward updates, and that later steps read. Their names are those of batch normalisation.

    Each step writes to a row of its own, so neither the batch nor the number of forwards in a step matter.
    """

    running_mean: Tensor
    num_batches_tracked: Tensor
    scratch: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(_MOST_STEPS, WIDTH))
        self.register_buffer("num_batches_tracked", torch.zeros(_MOST_STEPS, dtype=torch.int64))
        self.register_buffer("scratch", torch.full((WIDTH,), 0.125), persistent=False)

    def forward(self, hidden: Tensor, constant: Tensor, step: int) -> Tensor:
        row = step % _MOST_STEPS
        self.running_mean[row] = constant[step % LENGTH]
        self.num_batches_tracked[row] = 1
        earlier = self.running_mean[:row].sum(0) + self.num_batches_tracked[:row].sum() * self.scratch
        return hidden + earlier / 2


def _set_memory_layout(layout: str, *layers: nn.Linear) -> None:
    for layer, memory in zip(layers, torch.empty(len(layers), WIDTH, WIDTH), strict=True):
        if layout == "transposed":
            layer.weight = nn.Parameter(memory.clone().mT)
        elif layout == "sliced":
            layer.weight = nn.Parameter(memory)


def _in_order(names: list[str], order: str) -> list[str]:
    if order == "reversed":
        return names[::-1]
    if order == "swapped":
        partners = {"first": "second", "second": "first", "embed": "head", "head": "embed"}
        return [partners.get(name, name) for name in names]
    return names


class TokenModel(nn.Module):
    """Its activations are smooth, so that a rounding cannot flip one. `order` changes how it declares its layers."""

    position: Tensor

    def __init__(self, case: Job, order: str) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.empty(VOCABULARY))
        self.register_buffer("position", torch.empty(LENGTH, WIDTH))
        layers: dict[str, Any] = {"embed": nn.Embedding(VOCABULARY, WIDTH), "first": nn.Linear(WIDTH, WIDTH)}
        layers["body"] = {"attention": _Attention, "wide": _Wide}.get(case.model, nn.Identity)()
        layers["second"] = nn.Linear(WIDTH, WIDTH)
        layers["branches"] = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in case.branches)
        layers["again"] = layers["second"] if case.tied == "module" else nn.Identity()
        layers["head"] = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if case.tied and case.tied != "module":
            layers["head"].weight = layers["embed"].weight
        _set_memory_layout(case.layout, layers["first"], layers["second"])
        self.temperature = nn.Parameter(torch.empty(())) if case.layout == "scalar" else None
        for name in _in_order(list(layers), order):
            self.add_module(name, layers[name])
        self.modal = _ModeDependent() if case.modal else None
        self.running = _RunningBuffers() if case.running else None
        if case.frozen:
            for name in FROZEN:
                self.get_parameter(name).requires_grad_(False)

    def forward(self, ids: Tensor, routes: Tensor, poison: Tensor, step: Tensor) -> Tensor:
        layers: Any = self
        hidden = layers.body(layers.first(layers.embed(ids) + self.position).tanh())
        hidden = hidden + layers.again(layers.second(hidden).tanh())
        if self.modal is not None:
            hidden = self.modal(hidden, self.position)
        if self.running is not None:
            hidden = self.running(hidden, self.position, int(step[0]))
        for branch, route in zip(layers.branches, routes.unbind(1), strict=True):
            if route.any():
                hidden = hidden + branch(hidden).tanh() * (route == USE)[:, None, None]
        if self.temperature is not None:
            hidden = hidden * self.temperature.exp()
        return layers.head(hidden) + _AddToGradient.apply(self.shift, poison.sum(0))


class TinyModel(nn.Module):
    """Two parameters of one element each, and one for each branch. A rank may so hold none that a step uses."""

    table: Tensor

    def __init__(self, case: Job, order: str) -> None:
        super().__init__()
        self.register_buffer("table", torch.empty(2, VOCABULARY, VOCABULARY))
        names = ["gain", "shift"] + [f"branch{index}" for index in range(len(case.branches))]
        if order:
            names.reverse()
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.empty(1)))

    def forward(self, ids: Tensor, routes: Tensor, poison: Tensor, step: Tensor) -> Tensor:
        shift = _AddToGradient.apply(self.get_parameter("shift"), poison.sum())
        logits = 4 * (self.table[0, ids] * self.get_parameter("gain") + self.table[1, ids] * shift)
        for index, route in enumerate(routes.unbind(1)):
            if route.any():
                branch = self.table[index % 2, ids].roll(index + 1, -1) * self.get_parameter(f"branch{index}")
                logits = logits + branch * (route == USE)[:, None, None]
        return logits


def build(case: Job, order: str = "", restarts: int = 0, rank: int = 0) -> nn.Module:
    """On the CPU. It gets other weights after each restart, and with `case.apart` on each rank."""
    model = TinyModel(case, order) if case.model == "tiny" else TokenModel(case, order)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(model.named_buffers(recurse=False))
    rank_seed = rank if case.apart else 0
    for name in sorted(tensors):  # so that a tied weight gets the same values in any order
        tensor = tensors[name]
        # Only the cases of `trainer.buffers` demand that a checkpoint brings buffers back.
        restart_seed = restarts if name in parameters or case.running else 0
        shape = tensor.shape if tensor.numel() < 1000 else tensor.shape[1:]  # a large one repeats one row
        values = normal(shape, torch.float32, case.seed, name, rank_seed, restart_seed) / 3
        if case.precision != "float32":
            # Values that 16 bits can hold, since a trainer may derive its float32 weights from a model that it cast.
            values = (values * 64).round() / 64
        tensor.detach().copy_(values)
    return model


def aliases(model: nn.Module) -> list[list[str]]:
    """The names of each parameter. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return list(names.values())


def summary(case: Job) -> str:
    """For the transcript: the model, and the features that the case turns on."""
    entries = [case.model]
    for name in ("layout", "frozen", "tied", "modal", "running", "branches", "apart", "items", "magnitude"):
        value = getattr(case, name)
        if value:
            entries.append(f"{name}: {value}")
    return ", ".join(entries)
