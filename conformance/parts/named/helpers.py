"""The functions that the lines of a transcript can call, besides PyTorch's."""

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


class SeededData:
    """Weights and gradients that depend only on the case's seed, so both sides get the same."""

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
                if scale != 1:
                    values = values * scale
                values = laid_out_like(param, values)
                if self._sparse:
                    values = _as_sparse_rows(values)
                param.grad = values

    def perturb_optimizer_state(self, optimizer: Any, params: Params, names: Collection[str]) -> None:
        """Step `names` on unrelated gradients, then restore the weights. Only the optimizer's state has changed."""
        weights = cloned(params)
        flags = [param.requires_grad for param in params.values()]
        for name, param in params.items():
            param.requires_grad_(name in names)
        self.set_gradients(params, "elsewhere")
        optimizer.step()
        for param, flag in zip(params.values(), flags, strict=True):
            param.requires_grad_(flag)
        copy_weights(params, weights)


def _as_sparse_rows(values: Tensor) -> Tensor:
    """Like an embedding's gradient, with one row repeated.

    Not by single elements: adding those to a slice of a buffer, torch writes out of bounds.
    """
    rows = torch.tensor([*range(len(values)), 0], device=values.device)
    return torch.sparse_coo_tensor(
        rows[None], torch.cat([values, values[-1:] / 3]), values.shape, check_invariants=True
    )


class Closure:
    """Records the grad mode of each call."""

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


def inverse_decay(epoch: int) -> float:
    return 1 / (1 + epoch)


def laid_out_like(param: Tensor, values: Tensor) -> Tensor:
    """The full tensor `values`, with the strides or the sharding of `param`. Makes no collective call."""
    if isinstance(param, DTensor):
        return distribute_tensor(values, param.device_mesh, param.placements, src_data_rank=None)
    if param.is_contiguous():
        return values
    return torch.empty_like(param, requires_grad=False).copy_(values)


@torch.no_grad()
def copy_weights(params: Params, weights: Params) -> None:
    for name, param in params.items():
        param.copy_(weights[name])


def slices_of_one_buffer(params: Params) -> Params:
    slices = in_one_buffer([param.detach() for param in params.values()])
    sliced: Params = {}
    for (name, param), values in zip(params.items(), slices, strict=True):
        if isinstance(param, nn.Parameter):
            sliced[name] = nn.Parameter(values, param.requires_grad)
        else:
            sliced[name] = values.requires_grad_(param.requires_grad)
    return sliced


def fully_sharded(params: Params, layout: str, ranks: int = 0) -> Params:
    """Shard over the first `ranks` ranks, or over all of them if that is 0."""
    size = torch.distributed.get_world_size()
    if layout == "hybrid":
        mesh = hardware.mesh((2, size // 2), ("replicate", "shard"))
    elif ranks:
        mesh = hardware.mesh_of(tuple(range(ranks)))
    else:
        mesh = hardware.mesh((size,))

    def placement(param: nn.Parameter) -> Shard:
        if layout == "columns" and param.dim() > 1 and param.shape[1] % mesh.size(-1) == 0:
            return Shard(1)
        return Shard(0)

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
    """A copy of nested containers, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value.detach())
    if isinstance(value, Mapping):
        items = {key: cloned(item, change) for key, item in value.items()}
        if isinstance(value, Counter | OrderedDict):
            return type(value)(items)
        return items
    if type(value) in (list, tuple):
        return type(value)(cloned(item, change) for item in value)
    return value


def _halved(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor / 2
    return tensor.clone()


def with_other_values(checkpoint: Checkpoint) -> Checkpoint:
    """A valid checkpoint that differs in all state and in every group, so that loading any part of it shows."""
    other = cloned(checkpoint, _halved)
    for name, state in other["state"].items():
        if "step" in state:
            state["step"] = checkpoint["state"][name]["step"] + 1
    for group in other["param_groups"]:
        group["lr"] = group["lr"] / 2 + 0.0078125
    return other


def reverse_groups(groups: list[Any], members: Callable[[Any], Any]) -> list[Any]:
    """Empty groups keep their order among themselves, because a load can match them only by that."""
    empty = [group for group in groups if not members(group)]
    result = []
    for group in reversed(groups):
        if members(group):
            result.append(group)
        else:
            result.append(empty.pop(0))
    return result


def shuffled(checkpoint: Checkpoint) -> Checkpoint:
    """The same content, with every order changed that carries no meaning."""
    entries = list(checkpoint["state"].items())
    random.Random(len(entries)).shuffle(entries)
    state = {}
    for name, entry in reversed(entries):
        state[name] = dict(reversed(entry.items()))
    groups = []
    for group in reverse_groups(checkpoint["param_groups"], lambda group: group["params"]):
        groups.append(dict(reversed(group.items())))
    return {**checkpoint, "state": state, "param_groups": groups}


def overwrite(value: Any) -> None:
    """Destroy all that is mutable in a checkpoint. An optimizer that still shares any of it then goes wrong."""
    if isinstance(value, Tensor):
        if value.is_sparse:
            value.zero_()
        else:
            value.fill_(1)
    elif isinstance(value, dict):
        overwrite(tuple(value.values()))
        value.clear()
    elif isinstance(value, list):
        overwrite(tuple(value))
        value.clear()
    elif isinstance(value, tuple):
        for item in value:
            overwrite(item)
