"""Runs a `Shards` case: loads a checkpoint whose state is a `ShardedTensor`, with the same shards or with others.

No optimizer of `torch.optim` trains a `ShardedTensor`, so it is put into `optimizer.state` directly.
"""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import nn

from conformance import causes
from conformance._torch_private import sharded_tensor, sharding_spec
from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import Scope
from conformance.compare import expect
from conformance.errors import Inapplicable, Mismatch, about_saved_state

from .cases import Shard, Shards
from .checkpoint_layout import require_standard_layout

RECOUNTS = ("split", "merge", "move")
RELAYOUTS = ("swap", "resize", "other-dim", "wider", "taller", "dense-for-sharded", "sharded-for-dense", "reordered")

ShardPlace = tuple[int, list[int], list[int]]  # rank, offsets and sizes

_WIDTH = 4
_LIVE_STATE = "snapshot({name: optimizer.state[param] for name, param in params.items()})"


@about_saved_state()
def load_and_compare(subject: Subject, case: Shards) -> None:
    """A rank must load equal shards, and refuse a change to its own.

    If only other ranks' shards changed, it may do either. It still takes part, as the implementation may communicate.
    """
    side = _set_up(subject, case)
    change = case.recount or case.relayout
    before = None
    if case.atomic:
        before = side.read(_LIVE_STATE)
    expected = expect.snapshot(side["state"])
    must_refuse = _must_refuse(case, _own_shards(subject, side["live"]), _own_shards(subject, side["saved"]))
    what = f"a checkpoint with other shards ({change})"

    def load() -> None:
        side.run("optimizer.load_state_dict(checkpoint)")

    if not change:
        load()
    elif case.atomic or not (must_refuse or change == "reordered"):  # any exception will do
        try:
            load()
        except Exception:
            if case.atomic:
                expect.same("state after a refused load", side.read(_LIVE_STATE), before)
            return
        if must_refuse:
            raise Mismatch(f"{what} was accepted, and must be refused", cause=causes.ACCEPTED_CHECKPOINT)
        return
    elif must_refuse:
        expect.refusal(what, load, ValueError, cause=causes.ACCEPTED_CHECKPOINT)
        return
    elif expect.refused("shards in another order", load, ValueError):  # if accepted, they must be matched by offset
        return
    if case.overwritten:
        side.run("for shard in values['last'].local_shards(): shard.tensor.zero_()")
    expect.same("state", side.read(_LIVE_STATE), expected)
    expect.same("state_dict()['state']", side.read("snapshot(optimizer.state_dict()['state'])"), expected)


def _must_refuse(case: Shards, live: list[ShardPlace], saved: list[ShardPlace]) -> bool:
    if case.recount:
        return len(live) != len(saved)
    return sorted(live) != sorted(saved) or case.relayout in ("dense-for-sharded", "sharded-for-dense", "taller")


def _own_shards(subject: Subject, places: list[ShardPlace]) -> list[ShardPlace]:
    return [(rank, offsets, sizes) for rank, offsets, sizes in places if rank == subject.rank]


def _set_up(subject: Subject, case: Shards) -> Scope:
    """An `optimizer` with sharded state, and a `checkpoint` whose last sharded state is changed as the case says."""
    places = _places(case, subject.world_size, _WIDTH)
    variables = {
        "torch": torch,
        "nn": nn,
        "NamedOptimizer": subject.impl.NamedOptimizer,
        "snapshot": expect.snapshot,
        "sharded": partial(_random_sharded_tensor, subject, case),
        "ones": partial(torch.ones, dtype=getattr(torch, case.dtype), device=subject.device),
    }
    side = Scope(variables)
    dense = f"ones({_full_shape(places)})"
    side.run(f"params = {{name: nn.Parameter({dense}) for name in ('first', 'last')}}")
    side.run("optimizer = NamedOptimizer(params, torch.optim.SGD, lr=0.1, momentum=0.9)")
    side.run("sum(params.values()).sum().backward(); optimizer.step()")
    require_standard_layout(subject, side["optimizer"].state_dict())
    side.run(f"live, saved = {places}, {_saved_places(subject, case)}", "each shard's rank, offsets and sizes")
    side.run("optimizer.state[params['first']]['sharded'] = sharded(live, 'live')")
    live, saved = "sharded(live, 0)", "sharded(saved, 2)"
    if case.relayout == "sharded-for-dense":
        live = dense
    elif case.relayout == "dense-for-sharded":
        saved = dense
    side.run(f"optimizer.state[params['last']]['sharded'] = {live}")
    side.run(f"values = {{'first': sharded(live, 1), 'last': {saved}}}")
    side.run(f"state = {{name: {{'momentum_buffer': 2 * {dense}, 'sharded': values[name]}} for name in params}}")
    side.run("checkpoint = {'state': state, 'param_groups': optimizer.state_dict()['param_groups']}")
    return side


def _places(case: Shards, world_size: int, width: int) -> list[ShardPlace]:
    if not case.shards:
        raise Inapplicable("there are no shards")
    places = []
    start = 0
    for shard in case.shards:
        rank = shard.rank % world_size
        if case.dim == 0:
            places.append((rank, [start, 0], [shard.rows, width]))
        else:
            places.append((rank, [0, start], [width, shard.rows]))
        start += shard.rows
    return places


def _saved_places(subject: Subject, case: Shards) -> list[ShardPlace]:
    """The shards of the checkpoint."""
    change = case.recount or case.relayout
    width = _WIDTH
    if change in ("split", "merge", "move", "swap", "resize"):
        case = dataclasses.replace(case, shards=_with_two_shards_changed(case, change))
    elif change == "taller":
        case = dataclasses.replace(case, shards=[*case.shards, Shard(0)])
    elif change == "other-dim":
        case = dataclasses.replace(case, dim=1 - case.dim)
    elif change == "wider":
        width += 1
    places = _places(case, subject.world_size, width)
    if change == "reordered":
        places.reverse()
    return places


def _with_two_shards_changed(case: Shards, change: str) -> list[Shard]:
    shards = list(case.shards)
    if len(shards) < 2:
        raise Inapplicable("there is only one shard")
    index = case.target % (len(shards) - 1)
    first, second = shards[index : index + 2]
    if change in ("split", "resize") and first.rows < 2:
        raise Inapplicable("the shard is too small to cut")
    replacements = {
        "split": [Shard(first.rank, 1), Shard(first.rank, first.rows - 1), second],
        "merge": [Shard(first.rank, first.rows + second.rows)],
        "move": [Shard(first.rank + 1, first.rows), second],
        "swap": [Shard(second.rank, first.rows), Shard(first.rank, second.rows)],
        "resize": [Shard(first.rank, first.rows - 1), Shard(second.rank, second.rows + 1)],
    }
    shards[index : index + 2] = replacements[change]
    return shards


def _full_shape(places: list[ShardPlace]) -> list[int]:
    _, offsets, sizes = max(places, key=lambda place: place[1:])  # the last shard
    return [offsets[0] + sizes[0], offsets[1] + sizes[1]]


@trusted()
def _random_sharded_tensor(subject: Subject, case: Shards, places: list[ShardPlace], label: str) -> Any:
    devices: list[Any] = [None] * subject.world_size
    torch.distributed.all_gather_object(devices, str(subject.device))
    metadata = []
    for rank, offsets, sizes in places:
        metadata.append(sharding_spec.ShardMetadata(offsets, sizes, f"rank:{rank}/{devices[rank]}"))
    spec = sharding_spec.EnumerableShardingSpec(metadata)
    tensor = sharded_tensor.zeros(spec, *_full_shape(places), dtype=getattr(torch, case.dtype))
    for shard in tensor.local_shards():
        values = subject.random(shard.tensor.shape, tensor.dtype, case.seed, label, shard.metadata.shard_offsets)
        shard.tensor.copy_(values)
    return tensor
