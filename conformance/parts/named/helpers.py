"""What the lines of a transcript call, besides PyTorch."""

import io
import random
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from conformance.clauses.subject import Subject, in_one_buffer
from conformance.compare import expect
from conformance.ranks import hardware

Checkpoint = dict[str, Any]
Params = dict[str, Tensor]


class Data:
    """Numbers that depend on the case's seed."""

    def __init__(self, subject: Subject, seed: int, sparse: bool, scale: float) -> None:
        self._subject, self._seed, self._sparse, self._scale = subject, seed, sparse, scale

    def randn(self, shape: tuple[int, ...], name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._subject.random(shape, dtype, self._seed, name)

    def set_gradients(self, params: Params, seed: object, but: Collection[str] = (), scale: float = 1.0) -> None:
        scale *= self._scale
        for name, param in params.items():
            param.grad = None
            if param.requires_grad and name not in but:
                values = self._subject.random(param.shape, param.dtype, self._seed, name, seed)
                values = like(param, values if scale == 1 else values * scale)
                param.grad = _by_rows(values) if self._sparse else values

    def step_elsewhere(self, optimizer: Any, params: Params, names: Collection[str]) -> None:
        """Gives `names` state that has nothing to do with the run, and leaves the weights as they were."""
        weights, flags = cloned(params), [param.requires_grad for param in params.values()]
        for name, param in params.items():
            param.requires_grad_(name in names)
        self.set_gradients(params, "elsewhere")
        optimizer.step()
        for param, flag in zip(params.values(), flags, strict=True):
            param.requires_grad_(flag)
        put(params, weights)


def _by_rows(values: Tensor) -> Tensor:
    """As an embedding's gradient, with a row that comes twice. Given single elements, torch writes beyond a slice."""
    rows = torch.tensor([*range(len(values)), 0], device=values.device)
    return torch.sparse_coo_tensor(
        rows[None], torch.cat([values, values[-1:] / 3]), values.shape, check_invariants=True
    )


class Closure:
    """Notes the grad mode of each call."""

    def __init__(self, set_gradients: Callable[..., None], params: Params, returns: object) -> None:
        self._set_gradients, self._params, self._returns = set_gradients, params, returns
        self.grad_modes: list[bool] = []

    def __call__(self) -> object:
        self.grad_modes.append(torch.is_grad_enabled())
        self._set_gradients(self._params, ("closure", len(self.grad_modes)))
        return self._returns


def factory(params: Any, cls: Any, marker: str, *, extra: str, **options: Any) -> Any:
    expect.same("the factory's further arguments", (marker, extra), ("positional", "keyword"))
    return cls(params, **options)


def inverse(epoch: int) -> float:
    return 1 / (1 + epoch)


def like(model: Tensor, values: Tensor) -> Tensor:
    """Whole `values`, laid out as `model` is. Not collective."""
    if isinstance(model, DTensor):
        return distribute_tensor(values, model.device_mesh, model.placements, src_data_rank=None)
    return values if model.is_contiguous() else torch.empty_like(model, requires_grad=False).copy_(values)


@torch.no_grad()
def put(params: Params, weights: Params) -> None:
    for name, param in params.items():
        param.copy_(weights[name])


def slices_of_one_buffer(params: Params) -> Params:
    slices = in_one_buffer([param.detach() for param in params.values()])
    return {
        name: nn.Parameter(values, param.requires_grad)
        if isinstance(param, nn.Parameter)
        else values.requires_grad_(param.requires_grad)
        for (name, param), values in zip(params.items(), slices, strict=True)
    }


def fully_sharded(params: Params, layout: str, ranks: int = 0) -> Params:
    """Over the first `ranks`, or all."""
    size = torch.distributed.get_world_size()
    if layout == "hybrid":
        mesh = hardware.mesh((2, size // 2), ("replicate", "shard"))
    else:
        mesh = hardware.mesh_of(tuple(range(ranks))) if ranks else hardware.mesh((size,))

    def placement(param: nn.Parameter) -> Shard:
        return Shard(int(layout == "columns" and param.dim() > 1 and param.shape[1] % mesh.size(-1) == 0))

    holder = nn.Module()
    for index, param in enumerate(params.values()):
        holder.register_parameter(f"p{index}", param)  # type: ignore[arg-type]
    fully_shard(holder, mesh=mesh, shard_placement_fn=placement)
    return dict(zip(params, holder.parameters(), strict=True))


def through_a_file(checkpoint: Checkpoint, map_location: str | None = None) -> Checkpoint:
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location=map_location)


def cloned(value: Any, change: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    if isinstance(value, Mapping):
        items = {key: cloned(item, change) for key, item in value.items()}
        return type(value)(items) if isinstance(value, Counter | OrderedDict) else items
    if type(value) in (list, tuple):
        return type(value)(cloned(item, change) for item in value)
    return change(value.detach()) if isinstance(value, Tensor) else value


def with_other_values(checkpoint: Checkpoint) -> Checkpoint:
    """A sound checkpoint that differs in all state and in every group, so that any part of it shows once loaded."""
    other = cloned(
        checkpoint, lambda tensor: tensor / 2 if tensor.is_floating_point() or tensor.is_complex() else tensor.clone()
    )
    for name, state in other["state"].items():
        state.update({"step": checkpoint["state"][name]["step"] + 1} if "step" in state else {})
    for group in other["param_groups"]:
        group["lr"] = group["lr"] / 2 + 0.0078125
    return other


def reversed_but_for_the_empty(groups: list[Any], members: Callable[[Any], Any]) -> list[Any]:
    empty = iter([group for group in groups if not members(group)])
    return [group if members(group) else next(empty) for group in reversed(groups)]


def shuffled(checkpoint: Checkpoint) -> Checkpoint:
    """The same content with every order changed that carries no meaning."""
    groups = reversed_but_for_the_empty(checkpoint["param_groups"], lambda group: group["params"])
    states = list(checkpoint["state"].items())
    random.Random(len(states)).shuffle(states)
    return {
        **checkpoint,
        "state": {name: dict(reversed(state.items())) for name, state in reversed(states)},
        "param_groups": [dict(reversed(group.items())) for group in groups],
    }


def overwrite(value: Any) -> None:
    """All that is mutable in a checkpoint."""
    if isinstance(value, Tensor):
        value.zero_() if value.is_sparse else value.fill_(1)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            overwrite(item)
        if not isinstance(value, tuple):
            value.clear()
