"""Loads a name-keyed checkpoint in two passes: plan and validate every write, then carry them out."""

import warnings
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._torch_private import ShardedTensor, tree_map_only
from ..portable import copy_data
from . import packing
from .checkpoint_shape import require_shape
from .names import Group, Names, parameters_of

# Schedulers add these to a group, so either side may have them alone.
SCHEDULER_OPTIONS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})


@dataclass
class _Plan:
    targets: list[Tensor] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)
    assignments: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)


def load(optimizer: Optimizer, names: Names, checkpoint: dict[str, Any]) -> None:
    require_shape(checkpoint)
    checkpoint = packing.unpack(checkpoint, optimizer, names)
    plan = _Plan()
    _plan_states(plan, optimizer, names, checkpoint["state"])
    _plan_groups(plan, optimizer, names, checkpoint["param_groups"])
    if plan.unmatched:
        # Before any write, because the caller may have turned warnings into errors.
        warnings.warn(
            f"{len(plan.unmatched)} entries of the checkpoint match nothing here and are not loaded, among them "
            f"{'; '.join(plan.unmatched[:5])}. Look for a prefix such as 'module.', or another grouping.",
            stacklevel=3,
        )
    with torch.no_grad():
        for target, source in zip(plan.targets, plan.sources, strict=True):
            target.copy_(source)
    for holder, key, value in plan.assignments:
        holder[key] = value


def _plan_states(plan: _Plan, optimizer: Optimizer, names: Names, states: dict[str, dict[str, Any]]) -> None:
    if any(states.values()) and not any(optimizer.state.values()):
        raise ValueError("this optimizer has no state to load into yet: call init_state() first")
    trained = set(map(id, parameters_of(optimizer)))
    for name, saved in states.items():
        parameter = names.parameters.get(name)
        if id(parameter) not in trained:
            plan.unmatched.append(f"the state of {name!r}")
            continue
        live = optimizer.state.get(parameter, {})  # type: ignore[arg-type]
        if saved.keys() != live.keys():
            remedy = "build it as the saved one was built"
            if not live:
                remedy = "unfreeze the parameter and call init_state()"
            raise ValueError(f"{name!r} has state {list(saved)} in the checkpoint, {list(live)} here: {remedy}")
        for key, value in saved.items():
            if isinstance(live[key], Tensor):
                _plan_tensor(plan, live[key], value, name, key)
            else:
                plan.assignments.append((live, key, _copy_beside(parameter, value)))


def _copy_beside(parameter: Any, value: Any) -> Any:
    """Tensors within a list or a dict have no live one to be written to, so they go where the parameter is."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), copy_data(value))


def _plan_tensor(plan: _Plan, live: Tensor, saved: Any, name: str, key: str) -> None:
    if not isinstance(saved, Tensor):
        raise AssertionError(
            f"state {key!r} of {name!r} is a tensor here, and a {type(saved).__name__} in the checkpoint: convert it"
        )
    if not _converts(saved.dtype, live.dtype):
        raise ValueError(
            f"state {key!r} of {name!r} is {saved.dtype} in the checkpoint, {live.dtype} here: "
            "load it into the kind of optimizer that saved it, or convert its values"
        )
    saved_layout, live_layout = _layout(saved), _layout(live)
    if saved_layout != live_layout:
        raise ValueError(
            f"state {key!r} of {name!r} is {saved_layout} in the checkpoint, {live_layout} here: "
            "load it into the model and sharding that it was saved from, or reshard with torch.distributed.checkpoint"
        )
    for target, source in zip(_local_pieces(live), _local_pieces(saved), strict=True):
        if source.is_meta:
            raise ValueError(f"state {key!r} of {name!r} is on the meta device in the checkpoint: load its values")
        plan.targets.append(target)
        plan.sources.append(source)


def _converts(saved: torch.dtype, live: torch.dtype) -> bool:
    """Whether a copy keeps the meaning. Bytes are a quantised optimizer's codes, while wider integers are counts."""
    if live.is_floating_point or live.is_complex:
        are_codes = not saved.is_floating_point and saved.itemsize == 1
        return not are_codes and (live.is_complex or not saved.is_complex)
    return saved == live or (min(saved.itemsize, live.itemsize) > 1 and not saved.is_complex)


def _layout(tensor: Tensor) -> dict[str, Any]:
    """All that must agree for a piece-by-piece copy to put every number where it belongs."""
    layout: dict[str, Any] = {"shape": tensor.shape}
    if isinstance(tensor, ShardedTensor):
        layout["local shards (offsets, sizes)"] = [
            (shard.metadata.shard_offsets, shard.metadata.shard_sizes) for shard in _shards(tensor)
        ]
    elif isinstance(tensor, DTensor):
        layout |= {"mesh": tensor.device_mesh.mesh.tolist(), "placements": tensor.placements}
    else:
        layout["layout"] = tensor.layout
    return layout


def _shards(tensor: ShardedTensor) -> list[Any]:
    return sorted(tensor.local_shards(), key=lambda shard: shard.metadata.shard_offsets)


def _local_pieces(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, ShardedTensor):
        return [shard.tensor for shard in _shards(tensor)]
    if isinstance(tensor, DTensor):
        return [tensor.to_local()]
    return [tensor]


def _plan_groups(plan: _Plan, optimizer: Optimizer, names: Names, groups: Iterable[Group]) -> None:
    # Only empty groups can share an identity, and those match in order.
    waiting: dict[frozenset[str], deque[Group]] = defaultdict(deque)
    for live in optimizer.param_groups:
        waiting[frozenset(names.first[parameter] for parameter in live["params"])].append(live)
    optional = SCHEDULER_OPTIONS - optimizer.defaults.keys()
    for saved in groups:
        candidates = waiting[names.identity(saved["params"])]
        if not candidates:
            plan.unmatched.append(f"the options of {_describe(saved)}")
            continue
        live = candidates.popleft()
        if (saved.keys() ^ live.keys()) - optional:
            raise ValueError(
                f"{_describe(saved)} has options {sorted(saved.keys() - live.keys())} only in the checkpoint, "
                f"{sorted(live.keys() - saved.keys())} only here: build the optimizer as the saved one was built"
            )
        for key, value in saved.items():
            if key != "params":
                plan.assignments.append((live, key, _option(value, live.get(key))))


def _option(saved: Any, live: Any) -> Any:
    # Never in place: groups may share one tensor `lr`, yet have been saved with different values.
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        return saved.to(live.device, copy=True)
    return copy_data(saved)


def _describe(group: Group) -> str:
    return f"the group of {len(group['params'])} parameters that starts {list(group['params'])[:3]}"
