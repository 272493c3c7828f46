"""State that is a `ShardedTensor`. No stock optimizer trains one, so the checks put it into `optimizer.state`."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import nn

from ..._torch_private import sharded_tensor, sharding_spec
from ...clause import clause
from ...compare import expect, tally
from ...errors import Inapplicable
from ...subject import Subject, trusted
from ..cases import Shard, Shards
from ..features import LOADS_IN_PLACE
from ..layout import require_usual

RECOUNTS = ("split", "merge", "move")
RELAYOUTS = ("swap", "resize", "other-dim", "wider", "dense-for-sharded", "sharded-for-dense")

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


def _prepared(subject: Subject, case: Shards, saved_boxes: list[Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """An optimizer, its live state by name, and a checkpoint in which the last sharded state has `saved_boxes`."""
    boxes, dtype = _boxes(case, subject.world_size), getattr(torch, case.dtype)
    params = {name: nn.Parameter(subject.random(_shape(boxes), dtype, name)) for name in ("first", "last")}
    with trusted():
        live = {name: _sharded(subject, case, boxes, f"live {name}") for name in params}
        saved = {"first": _sharded(subject, case, boxes, "first"), "last": _sharded(subject, case, saved_boxes, "last")}
    if case.variant in ("dense-for-sharded", "sharded-for-dense"):
        (saved if case.variant == "dense-for-sharded" else live)["last"] = torch.ones_like(params["last"])
    optimizer = subject.impl.NamedOptimizer(params, torch.optim.SGD, lr=0.1, momentum=0.9)
    for param in params.values():
        param.grad = torch.ones_like(param)
    optimizer.step()
    require_usual(subject, optimizer.state_dict())
    for name, param in params.items():
        optimizer.state[param]["sharded"] = live[name]
    states = {name: {"momentum_buffer": param.detach() * 2, "sharded": saved[name]} for name, param in params.items()}
    return optimizer, params, {"state": states, "param_groups": optimizer.state_dict()["param_groups"]}


def _state(optimizer: Any, params: dict[str, Any]) -> Any:
    return expect.snapshot({name: optimizer.state[param] for name, param in params.items()})


def _changed(subject: Subject, case: Shards) -> list[Any]:
    """The case's shards, changed as its variant says."""
    shards, size = list(case.shards), subject.world_size
    if len(shards) < 2:
        raise Inapplicable("there is only one shard")
    index = case.target % (len(shards) - 1)
    one, other = shards[index : index + 2]
    if case.variant in ("split", "resize") and one.rows < 2:
        raise Inapplicable("the shard is too small to cut")
    shards[index : index + 2] = {
        "split": [Shard(one.rank, 1), Shard(one.rank, one.rows - 1), other],
        "merge": [Shard(one.rank, one.rows + other.rows)],
        "move": [Shard(one.rank + 1, one.rows), other],
        "swap": [Shard(other.rank, one.rows), Shard(one.rank, other.rows)],
        "resize": [Shard(one.rank, one.rows - 1), Shard(other.rank, other.rows + 1)],
    }.get(case.variant, [one, other])
    changed = dataclasses.replace(case, shards=shards, dim=case.dim ^ (case.variant == "other-dim"))
    return _boxes(changed, size, _WIDTH + (case.variant == "wider"))


def _load_changed(subject: Subject, case: Shards) -> None:
    """The other ranks take part, as the implementation may communicate. They may load, or refuse too."""
    optimizer, _, checkpoint = _prepared(subject, case, _changed(subject, case))
    if _demands_refusal(subject, case):
        expect.refusal(
            f"a checkpoint with other shards ({case.variant})", lambda: optimizer.load_state_dict(checkpoint)
        )
    else:
        with contextlib.suppress(Exception):
            optimizer.load_state_dict(checkpoint)


def _demands_refusal(subject: Subject, case: Shards) -> str:
    """The clause under which this rank must refuse the changed shards, if there is one."""
    live, saved = _local(subject, _boxes(case, subject.world_size)), _local(subject, _changed(subject, case))
    if case.variant in RECOUNTS:
        return "named.shards.count" if len(live) != len(saved) else ""
    return "named.shards.layout" if live != saved or "dense" in case.variant else ""


def _load_reordered(subject: Subject, case: Shards) -> None:
    """The same shards, listed backwards. By position their offsets differ, so they are matched by offset or refused."""
    optimizer, params, checkpoint = _prepared(subject, case, _boxes(case, subject.world_size)[::-1])
    expected = expect.snapshot(checkpoint["state"])
    if not expect.refused("shards in another order", lambda: optimizer.load_state_dict(checkpoint)):
        expect.same("state after loading shards in another order", _state(optimizer, params), expected)


@clause("named.shards.load", "core", Shards(), Shards(shards=_SEVERAL), Shards(shards=[Shard(1)]), on_ranks=True)
def load(subject: Subject, case: Shards) -> None:
    """`ShardedTensor` state with the same layout loads, every local shard of it."""
    optimizer, params, checkpoint = _prepared(subject, case, _boxes(case, subject.world_size))
    expected = expect.snapshot(checkpoint["state"])
    optimizer.load_state_dict(checkpoint)
    for state in checkpoint["state"].values() if LOADS_IN_PLACE.present(subject) else ():
        for shard in state["sharded"].local_shards():
            shard.tensor.zero_()
    expect.same("state", _state(optimizer, params), expected)
    expect.same("state_dict()['state']", expect.snapshot(optimizer.state_dict()["state"]), expected)


@clause("named.shards.count", "core", *(Shards(shards=_SEVERAL, variant=v) for v in RECOUNTS), on_ranks=True)
def count(subject: Subject, case: Shards) -> None:
    """Refuses another number of local shards (`ValueError`), on each rank where it differs."""
    _load_changed(subject, case)


@clause(
    "named.shards.layout",
    "strict",
    *(Shards(shards=_SEVERAL, variant=v) for v in RELAYOUTS),
    *(Shards(shards=_ALTERNATING, variant=v, target=at) for v in ("swap", "resize") for at in (2, 4)),
    Shards(shards=_ALTERNATING, variant="reordered"),
    on_ranks=True,
)
def layout(subject: Subject, case: Shards) -> None:
    """Refuses shards of other offsets or sizes, and dense for sharded or the reverse (`ValueError`)."""
    if case.variant == "reordered":
        return _load_reordered(subject, case)
    _load_changed(subject, case)


@clause(
    "named.shards.atomic",
    "strict",
    *(Shards(shards=_SEVERAL, variant=variant) for variant in ("split", "resize", "dense-for-sharded")),
    on_ranks=True,
)
def atomic(subject: Subject, case: Shards) -> None:
    """A load that is refused over its shards changes nothing on the rank that refuses."""
    optimizer, params, checkpoint = _prepared(subject, case, _changed(subject, case))
    before = _state(optimizer, params)
    try:
        optimizer.load_state_dict(checkpoint)
    except Exception:
        expect.same("state after a refused load", _state(optimizer, params), before)
    else:
        tally.nothing_compared(left_to=_demands_refusal(subject, case))
