"""Resuming with parameters that are spread over the ranks."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardDim

from ...clause import clause
from ...compare import expect
from ...compare.gathering import whole
from ...ranks import hardware
from ...subject import Subject, trusted
from ...training.loop import Loop
from ..cases import RESUME, STEP, TWO_GROUPS, Op, Param, Sharded
from ..judge import Twins
from ..layout import is_other, require_usual
from ..side import Side, like

FSDP_VARIANTS = ("flat", "nested", "flat-sharded", "original-sharded")

_UNEVEN = [Param("b", (5, 2)), Param("a", (1,))]


def _fully_sharded(params: list[nn.Parameter], mesh: DeviceMesh, layout: str = "rows") -> list[nn.Parameter]:
    def placement(param: nn.Parameter) -> ShardDim:
        return ShardDim(int(layout == "columns" and param.dim() > 1 and param.shape[1] % mesh.size(-1) == 0))

    holder = nn.Module()
    for index, param in enumerate(params):
        holder.register_parameter(f"p{index}", param)
    fully_shard(holder, mesh=mesh, shard_placement_fn=placement)
    return list(holder.parameters())


def _mesh(subject: Subject, layout: str) -> Any:
    if layout == "hybrid":
        return hardware.mesh((2, subject.world_size // 2), ("replicate", "shard"))
    return hardware.mesh((subject.world_size,))


@clause(
    "named.dtensor.resume",
    "core",
    Sharded(params=_UNEVEN, ops=[STEP, STEP, RESUME]),
    Sharded(layout="columns", params=[Param(shape=(2, 6))], ops=[STEP, Op("resume", how=["rewind"])]),
    Sharded(layout="hybrid", ops=[STEP, Op("resume", how=["reorder"])], **TWO_GROUPS),
    on_ranks=True,
)
def dtensor_resume(subject: Subject, case: Sharded) -> None:
    """With `fully_shard` parameters, resume is exact and placements are kept."""
    spread = functools.partial(_fully_sharded, mesh=_mesh(subject, case.layout), layout=case.layout)
    Twins(subject, case, spread=spread).play_to_resume()


def _share_files(folder: Path) -> None:
    """The ranks may be on several machines, with no folder in common."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {file.name: file.read_bytes() for file in folder.iterdir()})
    for files in everyone:
        for name, content in files.items():
            (folder / name).write_bytes(content)


@clause(
    "named.dcp.resume",
    "core",
    *(Sharded(variant=variant, params=_UNEVEN, ops=[STEP, STEP]) for variant in ("same", "fewer", "more")),
    Sharded(variant="same", ops=[STEP], **TWO_GROUPS),
    on_ranks=True,
)
def dcp_resume(subject: Subject, case: Sharded) -> None:
    """Round-trips through `torch.distributed.checkpoint`, also into another world size."""
    everyone, fewer = tuple(range(subject.world_size)), tuple(range(subject.world_size - 1))
    savers, loaders = {"fewer": (everyone, fewer), "more": (fewer, everyone)}.get(case.variant, (everyone, everyone))
    groups = {ranks: hardware.subgroup(ranks) for ranks in (everyone, fewer)}

    def twins_on(ranks: tuple[int, ...]) -> Twins:
        return Twins(subject, case, spread=functools.partial(_fully_sharded, mesh=hardware.mesh_of(ranks)))

    with tempfile.TemporaryDirectory() as folder:
        expected: list[Any] = [None]
        if subject.rank in savers:
            saver = twins_on(savers).play()
            dcp.save(
                {"optimizer": saver.theirs.optimizer.state_dict()}, checkpoint_id=folder, process_group=groups[savers]
            )
            expected = [_gathered(saver.plain)]
        dist.broadcast_object_list(expected, src=0)
        _share_files(Path(folder))
        if subject.rank in loaders:
            loader = twins_on(loaders).play()
            loader.rebuild()
            loader.stray()
            checkpoint = {"optimizer": loader.theirs.optimizer.state_dict()}
            dcp.load(checkpoint, checkpoint_id=folder, process_group=groups[loaders])
            # What dcp.load wrote in place must not hide a load_state_dict that does nothing.
            loaded = _cloned(checkpoint["optimizer"])
            loader.stray()
            loader.theirs.optimizer.load_state_dict(loaded)
            _scatter(expected[0], loader.plain)
            loader.compare(f"after saving on {len(savers)} ranks and loading on {len(loaders)}")
            loader.train_on()


def _cloned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _cloned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    return value.clone() if torch.is_tensor(value) else value


def _gathered(side: Side) -> dict[tuple[str, str], torch.Tensor]:
    states = side.state().items()
    return {(name, key): whole(v).cpu() for name, state in states for key, v in state.items() if isinstance(v, DTensor)}


def _scatter(values: dict[tuple[str, str], torch.Tensor], side: Side) -> None:
    """Another sharding may round differently, so the judge takes over the very numbers that were saved."""
    for (name, key), value in values.items():
        side.optimizer.state[side.params[name]][key] = like(side.params[name], value.to(side.subject.device))


def _fsdp_model(subject: Subject, case: Sharded) -> FullyShardedDataParallel:
    torch.manual_seed(case.seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).to(subject.device)
    wrap = functools.partial(
        FullyShardedDataParallel, device_id=subject.device, use_orig_params="original" in case.variant
    )
    if case.variant == "nested":
        model[2] = wrap(model[2])
    wrapped = wrap(model)
    if "sharded" in case.variant:
        FullyShardedDataParallel.set_state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT)
    return wrapped


@clause("named.fsdp.resume", "strict", *(Sharded(variant=variant) for variant in FSDP_VARIANTS), on_ranks=True)
def fsdp_resume(subject: Subject, case: Sharded) -> None:
    """With `module=` a `FullyShardedDataParallel`, state is saved under the model's own names and loads back."""

    def train(model: nn.Module, optimizer: Any, *steps: int) -> None:
        def loss(step: int) -> torch.Tensor:
            return model(subject.random((4, 3), torch.float32, case.seed, subject.rank, step)).square().sum()

        Loop(model, loss, optimizer).train(*steps)

    def named(model: nn.Module, lr: float) -> Any:
        return subject.impl.NamedOptimizer(model.named_parameters(), torch.optim.Adam, module=model, lr=lr)

    with trusted():
        judge, first, second = (_fsdp_model(subject, case) for _ in range(3))
        plain = torch.optim.Adam(judge.parameters(), lr=0.1)
        train(judge, plain, 1, 2)
        expected = expect.snapshot(FullyShardedDataParallel.optim_state_dict(judge, plain)["state"])
        train(judge, plain, 3, 4)
    saver, loader = named(first, lr=0.1), named(second, lr=0.7)
    train(first, saver, 1, 2)
    checkpoint = saver.state_dict()
    saved = None if is_other(subject, checkpoint) else expect.snapshot(checkpoint["state"])
    train(second, loader, 9)
    with torch.no_grad():
        for target, source in zip(second.parameters(), first.parameters(), strict=True):
            target.copy_(source)
    loader.load_state_dict(checkpoint)
    train(second, loader, 3, 4)
    expect.same("the weights after resuming", *([p.detach() for p in model.parameters()] for model in (second, judge)))
    require_usual(subject, checkpoint)
    expect.same("state_dict()['state']", saved, expected)
    names = [name for group in checkpoint["param_groups"] for name in group["params"]]
    expect.same("the names in state_dict()['param_groups']", sorted(names), sorted(expected))
