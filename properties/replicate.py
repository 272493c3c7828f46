"""Models, options and schedules for `replicate`."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from conformance.replicate.cases import Block, Pass, Training
from conformance.replicate.clauses import gradients, synchronisation
from conformance.replicate.judge import GROUPINGS
from conformance.replicate.models import USAGE

from .space import Choose, Space

_PLAIN = ("linear", "conv", "attention", "embedding", "layer-norm", "scalar")
_SPECIAL = ("channels-last", "dropout", "complex", "large", "many")
_EXTREME = ("near-overflow", "near-underflow", "non-finite", "zero")
_BUFFERED = ("buffers", "batch-norm", "constant")
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_BUCKETS: tuple[dict[str, Any], ...] = ({}, {"bucket_cap_mb": 1e-5}, {"bucket_cap_mb": 1e-4})
_VIEW, _STATIC, _UNUSED = {"gradient_as_bucket_view": True}, {"static_graph": True}, {"find_unused_parameters": True}

_ON, _OFF = Pass(), Pass(sync=False)
_ON_TOP, _OFF_TOP = Pass(before="keep"), Pass(sync=False, before="keep")
_SYNCED = (
    [Pass(times=3)],
    [Pass(before="keep", times=3)],
    [Pass(before="zero", times=3)],
    [Pass("eval", times=2), _ON],
    [_ON, Pass("eval-no_grad"), _ON, Pass("no_grad", before="keep"), _ON_TOP],
    [Pass("no_grad"), Pass(times=2)],
)
_LONG = [Pass(times=14)]
_ACCUMULATING = (
    [_OFF, _ON_TOP, _OFF, _ON_TOP],
    [_ON, _OFF, _OFF_TOP, _OFF_TOP, _ON_TOP, _ON],
    [_OFF, _ON, _ON],  # what was accumulated is thrown away
    [_OFF, Pass("eval-no_grad", sync=False, before="keep"), _OFF_TOP, Pass("no_grad", before="keep"), _ON_TOP],
    [_ON, _OFF_TOP, Pass(before="zero"), Pass(sync=False, before="zero"), _ON_TOP],
    [Pass(sync=False, toggled=True), Pass(before="keep", toggled=True), _OFF, _ON_TOP],
)
# Every kind of pass after every other, since each leaves flags behind for the next.
_KINDS = [Pass(mode, sync, "keep") for mode in ("train", "no_grad") for sync in (True, False)]
_PAIRS = [[one, other, _ON_TOP] for one in _KINDS for other in _KINDS]
_ALTERNATING = [[Pass(sync=sync, forwards=2, alternating=True), _OFF, _ON_TOP] for sync in (True, False)]

_BLOCK_AXES = {field.name for field in dataclasses.fields(Block)} - {"kind", "dtype"}


def _block(choose: Choose) -> Block:
    traits = {name: choose.rarely(name, 2) for name in sorted(_BLOCK_AXES & choose.axes.keys())}
    return Block(
        choose("kind"), dtype=choose.rarely("block dtype", 5) if "block dtype" in choose.axes else None, **traits
    )


def _training(amend: Callable[[Choose, Training], Training] | None) -> Callable[[Choose], Training]:
    def build(choose: Choose) -> Training:
        blocks = [_block(choose)]
        for _ in range(choose.number(0, 2)):
            blocks.insert(choose.number(0, len(blocks)), _block(choose))
        fields = {name: choose.rarely(name, 3) for name in ("dtype", "scale", "autocast") if name in choose.axes}
        fields |= {name: choose(name) for name in ("passes", "groups", "variant") if name in choose.axes}
        options: dict[str, Any] = {}
        for axis in sorted(axis for axis in choose.axes if axis.startswith("options")):
            options |= choose(axis)
        case = Training(choose.number(0, 99), blocks, options=options, **fields)
        return amend(choose, case) if amend else case

    return build


def _with_a_tie(choose: Choose, case: Training) -> Training:
    """A tie needs an earlier block of the same kind."""
    blocks = []
    for block in case.blocks:
        blocks += [Block(block.kind), block] if block.tied else [block]
    return dataclasses.replace(case, blocks=blocks)


def _composable(choose: Choose, case: Training) -> Training:
    """Without what plain DDP cannot do: reentrant checkpointing of a layer that runs twice or may be unused."""
    case = _with_a_tie(choose, case)
    twice = any(block.tied for block in case.blocks) or case.passes[0].forwards > 1
    if twice or case.options.get("find_unused_parameters"):
        plain = [dataclasses.replace(block, checkpointed=block.checkpointed and "plain") for block in case.blocks]
        return dataclasses.replace(case, blocks=plain)
    return case


def _among_plain_blocks(choose: Choose, case: Training) -> Training:
    blocks = [Block(), *case.blocks] if choose.chance() else [*case.blocks, Block()]
    return _with_a_tie(choose, dataclasses.replace(case, blocks=blocks))


def _only_ignored_buffers(choose: Choose, case: Training) -> Training:
    """Whether other buffers are synchronised is for replicate.buffers to say."""
    blocks = [dataclasses.replace(b, ignored=True, tied="") if b.kind in _BUFFERED else b for b in case.blocks]
    return _among_plain_blocks(choose, dataclasses.replace(case, blocks=blocks))


def spaces(accelerated: bool) -> dict[str, list[Space]]:
    def space(each: int = 2, amend: Any = None, **axes: Sequence[Any]) -> Space:
        named = {name.replace("block_", "block "): values for name, values in axes.items()}
        return Space(_training(amend), {"kind": _PLAIN[:3], **named}, each, {"kind"} - axes.keys())

    def in_subgroups(amend: Any = None, **axes: Sequence[Any]) -> Space:
        """A lone rank, beside a group whose first rank is not the world's."""
        return space(1, amend, groups=("all-but-first",), **axes)

    frozen, tied, depth = ("", "first", "all"), ("", "weight", "module"), (0, 1, 3)
    buffer_options: list[dict[str, Any]] = [
        {},
        {"broadcast_buffers": False},
        {"broadcast_buffers": True},
        {"init_sync": False},
    ]
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        buffer_options += [{"forward_sync_buffers": False}, {"forward_sync_buffers": True}]
    buffered = (*_BUFFERED, "sync-batch-norm") if accelerated else _BUFFERED
    ignoring: dict[str, Any] = {
        "kind": (*_PLAIN[:3], *_BUFFERED),
        "ignored": (True, False),
        "depth": depth,
        "frozen": frozen,
    }
    return {
        "replicate.gradients": [
            space(
                3,
                kind=(*_PLAIN, *_SPECIAL, *_EXTREME),
                depth=depth,
                dtype=_DTYPES,
                block_dtype=(None, *_DTYPES),
                scale=(1.0, 1e-12, 1e-3, 1e4, 1e12),
                options=_BUCKETS,
                passes=(*_SYNCED, _LONG, [Pass(interrupted=True, times=3)]),
            ),
            *(space(kind=[kind], dtype=_DTYPES) for kind in _EXTREME[:2]),
            space(1, kind=("huge",), passes=([_ON],)),
            space(kind=_PLAIN[:2], autocast=(True,), scale=(1.0, 65536.0)),
        ],
        "replicate.training": [
            space(
                kind=_PLAIN,
                dtype=_DTYPES[:2],
                options=_BUCKETS[:2],
                variant=list(gradients.TRAINERS),
                passes=([Pass(times=5)],),
            )
        ],
        "replicate.options": [
            space(
                options=_BUCKETS,
                options_view=({}, _VIEW),
                options_graph=({}, _STATIC),
                passes=_SYNCED[:5],
                dtype=_DTYPES[:3],
            ),
            space(used=("never", "always"), options=(_STATIC, _STATIC | _VIEW), passes=(_SYNCED[0], _SYNCED[2])),
            in_subgroups(options=(_BUCKETS[1], _VIEW, _STATIC)),
        ],
        "replicate.unused": [
            space(
                3,
                used=list(USAGE)[1:7],
                options=_BUCKETS[:2],
                options_view=(_UNUSED, _UNUSED | _VIEW),
                passes=_SYNCED,
                kind=(*_PLAIN[:2], "zero"),
            ),
            in_subgroups(used=("rank-0", "other-ranks", "in-turn"), options=(_UNUSED,)),
        ],
        "replicate.accumulate": [
            space(passes=_ACCUMULATING, options=(*_BUCKETS[:2], _VIEW), dtype=_DTYPES[:3]),
            space(used=list(USAGE)[:0:-1], passes=_ACCUMULATING, options=(_UNUSED, _UNUSED | _VIEW)),
            space(1, passes=(*_PAIRS, *_ALTERNATING)),
            in_subgroups(passes=_ACCUMULATING[:2]),
        ],
        "replicate.comm-hook": [
            space(
                variant=gradients.HOOKS,
                options=(*_BUCKETS, _VIEW, _UNUSED),
                passes=_SYNCED,
                block_dtype=(None, "float64"),
            ),
            space(1, used=list(USAGE)[1:7], variant=gradients.HOOKS, options=(_UNUSED | _BUCKETS[1],)),
            in_subgroups(variant=gradients.HOOKS),
        ],
        "replicate.comm-hook.late": [space(variant=gradients.HOOKS, passes=(_SYNCED[0], _SYNCED[5]))],
        "replicate.sparse": [
            space(
                amend=_among_plain_blocks,
                kind=("sparse-embedding", "sparse-bag"),
                depth=depth,
                dtype=_DTYPES[:2],
                passes=_SYNCED[:4],
                options=_BUCKETS[:2],
            ),
            in_subgroups(_among_plain_blocks, kind=("sparse-embedding",)),
        ],
        "replicate.broadcast": [
            space(
                amend=_with_a_tie,
                kind=(*_PLAIN, *_SPECIAL, "slices", "quantised", "unsaved"),
                frozen=frozen,
                tied=tied,
                depth=depth,
                dtype=_DTYPES,
                passes=([_ON], [Pass("eval-no_grad"), _ON], [Pass("eval")]),
                options=_BUCKETS[:2],
            ),
            space(variant=list(synchronisation.LATE_CHANGES)[1:], frozen=frozen, passes=([Pass(times=2)],)),
            space(options=({"init_sync": False},), kind=_PLAIN[:1]),
            space(1, kind=("huge",), frozen=("all",), passes=([_ON],)),
        ],
        "replicate.groups": [space(groups=list(GROUPINGS)[1:], options=(*_BUCKETS[:2], _UNUSED), frozen=frozen[:2])],
        "replicate.ignored": [
            space(
                amend=_only_ignored_buffers,
                **ignoring,
                tied=tied,
                variant=list(synchronisation.CONTAINERS),
                options=({}, _UNUSED),
            ),
            in_subgroups(_among_plain_blocks, ignored=(True,)),
        ],
        "replicate.ignore-list": [space(amend=_only_ignored_buffers, **ignoring, variant=synchronisation.LISTINGS)],
        "replicate.buffers": [
            space(
                kind=buffered,
                depth=depth,
                dtype=_DTYPES[:3],
                options=buffer_options,
                passes=(*_SYNCED, *_ACCUMULATING[:4]),
            ),
            space(kind=buffered, groups=("all-but-first", "alternate", "mesh-rows"), frozen=frozen),
            space(1, kind=buffered[:1], passes=_PAIRS),
        ],
        "replicate.inference-first": [
            space(
                options=(*_BUCKETS[:2], _VIEW, _UNUSED),
                passes=([Pass("inference"), Pass(times=2)], [Pass("inference", times=2), _ON, Pass("inference"), _ON]),
            )
        ],
        "replicate.compose": [
            space(
                amend=_composable,
                tied=tied,
                frozen=frozen,
                checkpointed=("", "plain", "reentrant"),
                options=(*_BUCKETS[:2], _VIEW, _UNUSED),
                passes=([Pass(times=3)], [Pass(forwards=2, times=3)], [Pass(forwards=3), _ON_TOP]),
            ),
            space(
                2, _among_plain_blocks, variant=("siblings",), frozen=frozen, options=(*_BUCKETS[:2], _VIEW, _UNUSED)
            ),
            in_subgroups(variant=("siblings",)),
        ],
        "replicate.fully-shard": [space(amend=_among_plain_blocks, kind=_PLAIN[:2], sharded=(True,), depth=depth)],
        "replicate.in-place": [space(amend=_with_a_tie, kind=(*_PLAIN[:2], *_BUFFERED), tied=tied, frozen=frozen)],
    }
