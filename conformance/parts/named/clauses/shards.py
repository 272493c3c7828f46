"""State that is a `ShardedTensor`. No stock optimizer trains one, so the checks put it into `optimizer.state`."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import nn

from conformance import causes
from conformance._torch_private import sharded_tensor, sharding_spec
from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject, trusted
from conformance.clauses.transcript import Scope
from conformance.compare import expect
from conformance.errors import Inapplicable, Mismatch, about_saved_state

from ..cases import Shard, Shards
from ..layout import require_usual

RECOUNTS = ("split", "merge", "move")
RELAYOUTS = ("swap", "resize", "other-dim", "wider", "taller", "dense-for-sharded", "sharded-for-dense", "reordered")

_WIDTH = 4
_ALTERNATING = [Shard(index % 2, 2) for index in range(6)]
_SEVERAL = [Shard(0, 2), Shard(1, 2), Shard(0, 2), Shard(2, 1), Shard(1, 2)]


def _boxes(case: Shards, world_size: int, width: int = _WIDTH) -> list[tuple[int, list[int], list[int]]]:
    """Each shard's rank, offsets and sizes."""
    if not case.shards:
        raise Inapplicable("there are no shards")
    boxes, start = [], 0
    for shard in case.shards:
        order = -1 if case.dim else 1
        boxes.append((shard.rank % world_size, [start, 0][::order], [shard.rows, width][::order]))
        start += shard.rows
    return boxes


def _local(subject: Subject, boxes: list[Any]) -> list[Any]:
    return [(offsets, sizes) for rank, offsets, sizes in boxes if rank == subject.rank]


def _shape(boxes: list[Any]) -> list[int]:
    return [offset + size for offset, size in zip(*max(box[1:] for box in boxes), strict=True)]


@trusted()
def _sharded(subject: Subject, case: Shards, boxes: list[Any], label: str) -> Any:
    devices: list[Any] = [None] * subject.world_size
    torch.distributed.all_gather_object(devices, str(subject.device))
    spec = sharding_spec.EnumerableShardingSpec(
        [sharding_spec.ShardMetadata(offsets, sizes, f"rank:{rank}/{devices[rank]}") for rank, offsets, sizes in boxes]
    )
    tensor = sharded_tensor.zeros(spec, *_shape(boxes), dtype=getattr(torch, case.dtype))
    for shard in tensor.local_shards():
        shard.tensor.copy_(
            subject.random(shard.tensor.shape, tensor.dtype, case.seed, label, shard.metadata.shard_offsets)
        )
    return tensor


def _changed(subject: Subject, case: Shards) -> list[Any]:
    """The shards of the checkpoint."""
    shards, change = list(case.shards), case.recount or case.relayout
    if change in ("split", "merge", "move", "swap", "resize"):
        if len(shards) < 2:
            raise Inapplicable("there is only one shard")
        index = case.target % (len(shards) - 1)
        one, other = shards[index : index + 2]
        if change in ("split", "resize") and one.rows < 2:
            raise Inapplicable("the shard is too small to cut")
        shards[index : index + 2] = {
            "split": [Shard(one.rank, 1), Shard(one.rank, one.rows - 1), other],
            "merge": [Shard(one.rank, one.rows + other.rows)],
            "move": [Shard(one.rank + 1, one.rows), other],
            "swap": [Shard(other.rank, one.rows), Shard(one.rank, other.rows)],
            "resize": [Shard(one.rank, one.rows - 1), Shard(other.rank, other.rows + 1)],
        }[change]
    shards += [Shard(0)] * (change == "taller")
    changed = dataclasses.replace(case, shards=shards, dim=case.dim ^ (change == "other-dim"))
    return _boxes(changed, subject.world_size, _WIDTH + (change == "wider"))[:: -1 if change == "reordered" else 1]


def _prepared(subject: Subject, case: Shards) -> Scope:
    """An `optimizer` with sharded state, and a `checkpoint` whose last sharded state is changed as the case says."""
    boxes = _boxes(case, subject.world_size)
    names = {"torch": torch, "nn": nn, "NamedOptimizer": subject.impl.NamedOptimizer, "snapshot": expect.snapshot}
    names |= {
        "sharded": partial(_sharded, subject, case),
        "ones": partial(torch.ones, dtype=getattr(torch, case.dtype), device=subject.device),
    }
    side, dense = Scope(names), f"ones({_shape(boxes)})"
    side.run(f"params = {{name: nn.Parameter({dense}) for name in ('first', 'last')}}")
    side.run("optimizer = NamedOptimizer(params, torch.optim.SGD, lr=0.1, momentum=0.9)")
    side.run("sum(params.values()).sum().backward(); optimizer.step()")
    require_usual(subject, side["optimizer"].state_dict())
    side.run(f"live, saved = {boxes}, {_changed(subject, case)}", "each shard's rank, offsets and sizes")
    side.run("optimizer.state[params['first']]['sharded'] = sharded(live, 'live')")
    live = dense if case.relayout == "sharded-for-dense" else "sharded(live, 0)"
    saved = dense if case.relayout == "dense-for-sharded" else "sharded(saved, 2)"
    side.run(f"optimizer.state[params['last']]['sharded'] = {live}")
    side.run(f"values = {{'first': sharded(live, 1), 'last': {saved}}}")
    side.run(f"state = {{name: {{'momentum_buffer': 2 * {dense}, 'sharded': values[name]}} for name in params}}")
    side.run("checkpoint = {'state': state, 'param_groups': optimizer.state_dict()['param_groups']}")
    return side


@about_saved_state()
def _play(subject: Subject, case: Shards) -> None:
    """Ranks whose own shards are unchanged take part, as the implementation may communicate. They may refuse too."""
    side, change = _prepared(subject, case), case.recount or case.relayout
    live = "snapshot({name: optimizer.state[param] for name, param in params.items()})"
    before, expected = side.read(live) if case.atomic else None, expect.snapshot(side["state"])
    own, saved = _local(subject, side["live"]), _local(subject, side["saved"])
    must_refuse = (
        len(own) != len(saved)
        if case.recount
        else sorted(own) != sorted(saved) or "dense" in change or change == "taller"
    )

    def load() -> None:
        side.run("optimizer.load_state_dict(checkpoint)")

    what = f"a checkpoint with other shards ({change})"
    if not change:
        load()
    elif case.atomic or not (must_refuse or change == "reordered"):
        try:
            load()
        except Exception:
            return expect.same("state after a refused load", side.read(live), before) if case.atomic else None
        if must_refuse:
            raise Mismatch(f"{what} was accepted, and must be refused", cause=causes.ACCEPTED_CHECKPOINT)
        return
    elif must_refuse:
        return expect.refusal(what, load, ValueError, cause=causes.ACCEPTED_CHECKPOINT)
    elif expect.refused("shards in another order", load, ValueError):  # or they are matched by their offsets
        return
    if case.overwritten:
        side.run("for shard in values['last'].local_shards(): shard.tensor.zero_()")
    expect.same("state", side.read(live), expected)
    expect.same("state_dict()['state']", side.read("snapshot(optimizer.state_dict()['state'])"), expected)


@clause(
    "named.shards.load",
    "core",
    Shards(),
    Shards(shards=_SEVERAL, overwritten=True),
    Shards(shards=[Shard(1)]),
    on_ranks=True,
)
def load(subject: Subject, case: Shards) -> None:
    """`ShardedTensor` state with the same layout loads, every local shard of it."""
    _play(subject, case)


@clause("named.shards.count", "core", *(Shards(shards=_SEVERAL, recount=how) for how in RECOUNTS), on_ranks=True)
def count(subject: Subject, case: Shards) -> None:
    """Refuses another number of local shards (`ValueError`), on each rank where it differs."""
    _play(subject, case)


@clause(
    "named.shards.layout",
    "strict",
    *(Shards(shards=_SEVERAL, relayout=how) for how in RELAYOUTS),
    *(Shards(shards=_ALTERNATING, relayout=how, target=at) for how in ("swap", "resize") for at in (2, 4)),
    on_ranks=True,
)
def layout(subject: Subject, case: Shards) -> None:
    """Refuses shards of other offsets or sizes, and dense for sharded or the reverse (`ValueError`)."""
    _play(subject, case)


@clause(
    "named.shards.atomic",
    "strict",
    *(Shards(shards=_SEVERAL, recount=how, atomic=True) for how in RECOUNTS),
    *(Shards(shards=_SEVERAL, relayout=how, atomic=True) for how in ("resize", "dense-for-sharded")),
    on_ranks=True,
)
def atomic(subject: Subject, case: Shards) -> None:
    """A load that is refused over its shards changes nothing on the rank that refuses."""
    _play(subject, case)
