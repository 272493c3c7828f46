"""The model of a case, and the forms that its arguments and its output can have."""

import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from conformance._torch_private import tree_leaves
from conformance.errors import Interruption

from .layers import WIDTH, ForwardInfo, apply_layer

Pair = namedtuple("Pair", ["value", "label"])


@dataclasses.dataclass
class DataclassOutput:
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
    "dataclass": (DataclassOutput, lambda out: out.value),
    "nothing": (lambda y: None, lambda out: out),
    "detached": (lambda y: y.detach(), lambda out: out),
}
OUTPUTS_WITHOUT_GRAPH = ("nothing", "detached")  # the model keeps the tensor for the loss in `kept`
# How forward gets its input `{0}` and its `ForwardInfo` `{1}`. It writes into `cache`, which is compared afterwards.
ARGUMENTS = {
    "": "{0}, {1}",
    "keywords": "x={0}, at={1}, mask=None, module=2, args=3, kwargs=4, inputs=5",
    "extras": "{0}, {1}, None, ('a', 2.0), [], {{}}, flag=False, cache=log",
    "one-tuple": "({0}, {1})",
    "one-dict": "{{'x': {0}, 'at': {1}}}",
    "nothing": "*model.hold({0}, {1})",
}
# When a block runs, by the value of `Block.used`.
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
    """A container. Its child has the name of the root's first, to expose the matching of names by their suffix."""

    def __init__(self, child: nn.Module) -> None:
        super().__init__()
        self.b1 = child

    def forward(self, x: Tensor, at: ForwardInfo) -> Tensor:
        return apply_layer(self.b1, self.b1, x, at)


class Model(nn.Module):
    """The blocks in a row, each with a skip connection. The root has a parameter, so some gradient always flows."""

    def __init__(self, output: str = "", **blocks: nn.Module) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(WIDTH))
        for name, block in blocks.items():
            self.add_module(name, block)
        self.names = list(blocks)
        self.output = output  # a key of OUTPUTS
        self.used: dict[str, Callable[[ForwardInfo], bool]] = {}  # for the blocks that do not always run
        self.checkpointed: dict[str, str] = {}
        self.wrapped_blocks: dict[str, Any] = {}  # called in place of a block, whose parameters keep their names
        self.held: tuple[Any, ...] = ()  # the inputs of a forward that takes no arguments
        self.calls_seen: list[str] = []  # the form of the arguments, which must be the same on both sides
        self.kept: dict[str, Tensor] = {}  # a "shift" of the input from a pre-hook, or the "output"

    def hold(self, *inputs: Any) -> tuple[()]:
        self.held = inputs
        return ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs:
            x, at = args
        else:
            x, at = tree_leaves((self.held, args, kwargs))[:2]
            types = {key: type(value).__name__ for key, value in (*enumerate(args), *kwargs.items())}
            self.calls_seen.append(f"{types} {args[2:]}")
            kwargs.get("cache", []).append("written")
        x = (x + self.kept.pop("shift", 0)).to(self.gain.dtype) * self.gain
        for name in self.names:
            if name not in self.used or self.used[name](at):
                x = x + self._run_block(name, x, at).tanh().to(x.dtype)
        if at.fails:
            raise Interruption
        return self.packed(x)

    def _run_block(self, name: str, x: Tensor, at: ForwardInfo) -> Tensor:
        block = getattr(self, name)
        dtype = x.dtype
        for tensor in chain(block.parameters(), block.buffers()):
            if tensor.is_floating_point():
                dtype = tensor.dtype
                break
        # The view gives the block an input of its own. So autograd adds up the block's share of that gradient first,
        # whatever wraps the block, and both sides round alike.
        block_input = x.to(dtype).view_as(x)
        call = self.wrapped_blocks.get(name, block)
        if name in self.checkpointed:
            reentrant = self.checkpointed[name] == "reentrant"
            return checkpoint(apply_layer, block, call, block_input, at, use_reentrant=reentrant)
        return apply_layer(block, call, block_input, at)

    def packed(self, y: Tensor) -> Any:
        if self.output in OUTPUTS_WITHOUT_GRAPH:
            self.kept["output"] = y
        pack, _ = OUTPUTS[self.output]
        return pack(y)

    def unpacked(self, output: Any) -> Tensor:
        if self.output in OUTPUTS_WITHOUT_GRAPH:
            return self.kept.pop("output")
        _, unpack = OUTPUTS[self.output]
        return unpack(output)


class ReplicatedByName(Model):
    """A class with a misleading name and its own `__call__` and `__deepcopy__`, whose instances are false."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.calls_seen.append("its own __call__")
        return super().__call__(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __len__(self) -> int:
        return 0
