"""The model that a case describes, its data and its loss."""

import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from conformance._torch_private import tree_leaves
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import call
from conformance.compare.gathering import assign
from conformance.errors import Interruption

from .cases import Training
from .layers import LAYERS, WIDTH, Moment, applied

Pair = namedtuple("Pair", ["value", "label"])


@dataclasses.dataclass
class Result:
    value: Tensor
    label: str = "label"


# For each structure of the output, how to pack a tensor into it and how to get it out.
OUTPUTS: dict[str, tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]] = {
    "": (lambda y: y, lambda out: out),
    "tuple": (lambda y: (None, y, 3), lambda out: out[1]),
    "single": (lambda y: (y,), lambda out: out[0]),
    "nested": (lambda y: {"a": [y.detach().long(), {"b": y}], "c": "text"}, lambda out: out["a"][1]["b"]),
    "ordered": (lambda y: OrderedDict(z=y, a=None), lambda out: out["z"]),
    "namedtuple": (lambda y: Pair(y, "label"), lambda out: out.value),
    "dataclass": (Result, lambda out: out.value),
    "nothing": (lambda y: None, lambda out: out),
    "detached": (lambda y: y.detach(), lambda out: out),
}
KEPT = ("nothing", "detached")  # with these, the tensor for the loss is kept in an attribute
# How forward gets its input `{0}` and its moment `{1}`. It writes into `cache`, which the caller reads afterwards.
ARGUMENTS = {
    "": "{0}, {1}",
    "keywords": "x={0}, at={1}, mask=None, module=2, args=3, kwargs=4, inputs=5",
    "extras": "{0}, {1}, None, ('a', 2.0), [], {{}}, flag=False, cache=log",
    "one-tuple": "({0}, {1})",
    "one-dict": "{{'x': {0}, 'at': {1}}}",
    "nothing": "*model.hold({0}, {1})",
}
USAGE = {
    "always": "True",
    "never": "False",
    "rank-0": "at.rank == 0",
    "other-ranks": "at.rank != 0",
    "first-step": "at.step == 1",
    "later-steps": "at.step > 1",
    "in-turn": "(at.rank + at.step) % 2 == 0",
    "unsynced": "not at.sync",
    "unsynced-on-rank-1": "not at.sync and at.rank == 1",
}


class Nest(nn.Module):
    """It repeats a name of the root's, so that a parameter's name ends in another's, to expose matching by suffix."""

    def __init__(self, child: nn.Module) -> None:
        super().__init__()
        self.b1 = child

    def forward(self, x: Tensor, at: Moment) -> Tensor:
        return applied(self.b1, self.b1, x, at)


class Model(nn.Module):
    """The blocks in a row, each with a skip connection. The root has a parameter, so some gradient always flows."""

    def __init__(self, output: str = "", **blocks: nn.Module) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(WIDTH))
        for name, block in blocks.items():
            self.add_module(name, block)
        self.names, self.output = list(blocks), output
        self.used: dict[str, Callable[[Moment], bool]] = {}
        self.checkpointed: dict[str, str] = {}
        self.routes: dict[str, Any] = {}  # what to call in place of a block, which keeps its parameters' names
        self.held: tuple[Any, ...] = ()
        self.seen: list[str] = []  # the form of the arguments
        self.kept: dict[str, Tensor] = {}

    def hold(self, *inputs: Any) -> tuple[()]:
        self.held = inputs
        return ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs:
            x, at = args
        else:
            x, at = tree_leaves((self.held, args, kwargs))[:2]
            kinds = {name: type(value).__name__ for name, value in (*enumerate(args), *kwargs.items())}
            self.seen.append(f"{kinds} {args[2:]}")
            kwargs.get("cache", []).append("written")
        x = (x + self.kept.pop("shift", 0)).to(self.gain.dtype) * self.gain
        for name in self.names:
            if name not in self.used or self.used[name](at):
                x = x + self._through(name, x, at).tanh().to(x.dtype)
        if at.fails:
            raise Interruption
        return self.packed(x)

    def _through(self, name: str, x: Tensor, at: Moment) -> Tensor:
        block = getattr(self, name)
        floats = (tensor for tensor in chain(block.parameters(), block.buffers()) if tensor.is_floating_point())
        # With an input of its own, a block's share of that gradient is added up first, whatever wraps the block.
        inner, call = x.to(next(floats, x).dtype).view_as(x), self.routes.get(name, block)
        if name in self.checkpointed:
            return checkpoint(applied, block, call, inner, at, use_reentrant=self.checkpointed[name] == "reentrant")
        return applied(block, call, inner, at)

    def packed(self, y: Tensor) -> Any:
        if self.output in KEPT:
            self.kept["output"] = y
        return OUTPUTS[self.output][0](y)

    def unpacked(self, output: Any) -> Tensor:
        return self.kept.pop("output") if self.output in KEPT else OUTPUTS[self.output][1](output)


class ReplicatedByName(Model):
    """A class with a misleading name and its own `__call__` and `__deepcopy__`, whose instances are false."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.seen.append("its own __call__")
        return super().__call__(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __len__(self) -> int:
        return 0


def name_of(index: int) -> str:
    """One block's name starts another's (b1, b10), to expose matching by prefix."""
    return f"b1{'0' * index}"


def source(case: Training) -> list[str]:
    """The lines that build `model`, but for its values."""
    blocks, later = [], []
    for index, block in enumerate(case.blocks):
        name, layer = name_of(index), LAYERS[block.kind]
        made = f"subclassed({layer})" if case.subclass else layer
        blocks.append(f"{name}={'Nest(' * block.depth}{made}{')' * block.depth}")
        path = f"model.{name}" + ".b1" * block.depth
        before = f"model.{name_of(index - 1)}" + ".b1" * case.blocks[index - 1].depth
        lines = {
            f"cast({path}, torch.{block.dtype})": block.dtype,
            f"{path} = {before}": block.tied == "module",
            f"{path}.weight = {before}.weight": block.tied == "weight"
            and layer.startswith(("nn.Linear", "nn.Conv", "nn.Emb", "nn.Layer", "nn.Batch")),
            f"{path}.requires_grad_(False)": block.frozen == "all",
            f"for param in list({path}.parameters())[:1]: param.requires_grad_(False)": block.frozen == "first",
            f"{path}.eval()": block.in_eval,
            f"model.used[{name!r}] = lambda at: {USAGE[block.used]}": block.used != "always",
            f"model.checkpointed[{name!r}] = {block.checkpointed!r}": block.checkpointed,
        }
        later += [line for line, applies in lines.items() if applies]
    built = call("ReplicatedByName" if case.subclass else "Model", repr(case.output) * bool(case.output), *blocks)
    first = f"model = {built}.to(device)"
    return [first, *[f"cast(model, torch.{case.dtype})"] * (case.dtype != "float32"), *later]


def cast(module: nn.Module, dtype: torch.dtype) -> None:
    """As `to`, but what is complex stays so."""
    for layer in module.modules():
        for param in layer.parameters(recurse=False):
            param.data = param.data.to(dtype) if param.is_floating_point() else param.data
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(dtype) if buffer.is_floating_point() else buffer)


@torch.no_grad()
def fill(subject: Subject, module: nn.Module, *seed: object) -> None:
    """Give the parameters values that depend on the seed, and the floating-point buffers some that differ by rank."""
    for name, param in module.named_parameters():
        shape = param.shape if param.numel() < 1000 else param.shape[-1:]  # a large one repeats one row
        if param.dtype == torch.int8:
            param.copy_(subject.random(shape, torch.float32, name, *seed).tanh() * 100)
        else:
            assign(param, subject.random(shape, param.dtype, name, *seed) / 2)
    for name, buffer in module.named_buffers():
        if buffer.is_floating_point():
            buffer.copy_(subject.random(buffer.shape, buffer.dtype, name, *seed, subject.rank).abs())


@torch.no_grad()
def set_apart(model: nn.Module, rank: int, how: str) -> None:
    for param in model.parameters():
        if rank and how == "nan" and param.is_floating_point():
            param.fill_(torch.nan)
        elif rank and param.numel():
            (param if how == "signs" else param[(-1,) * param.dim()]).neg_()


@torch.no_grad()
def shrink(model: nn.Module) -> None:
    """Weights move between passes without regard to gradients, so both sides keep bit-equal weights."""
    for param in model.parameters():
        if param.is_floating_point() or param.is_complex():
            param.mul_(0.875)


def batch(subject: Subject, seed: int, rank: int, *step: int) -> Tensor:
    """Ranks have different numbers of rows, which must not weight the mean."""
    return subject.random((3 + rank % 2, WIDTH), torch.float32, seed, rank, *step)


def loss(output: Tensor) -> Tensor:
    wide = output.double()
    return (wide + wide.square() / 4).mean()
