"""Resuming with parameters that are spread over the ranks."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from conformance.clauses.clause import clause
from conformance.clauses.subject import Subject
from conformance.compare.gathering import whole
from conformance.ranks import hardware

from ..cases import TWO_GROUPS, Param, Program, Redistributed
from ..helpers import like
from ..judge import Twins, play
from ..operations import Resume, Step
from ..side import Side

_UNEVEN = [Param("b", (5, 2)), Param("a", (1,))]


@clause(
    "named.dtensor.resume",
    "core",
    Program(layout="rows", params=_UNEVEN, ops=[Step(2), Resume()]),
    Program(layout="columns", params=[Param(shape=(2, 6))], ops=[Step(), Resume(rewind=True)]),
    Program(layout="hybrid", ops=[Step(), Resume(reorder=True)], **TWO_GROUPS),
    on_ranks=True,
)
def dtensor_resume(subject: Subject, case: Program) -> None:
    """With `fully_shard` parameters, resume is exact and placements are kept."""
    play(subject, case)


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
    *(Redistributed(layout="rows", onto=onto, params=_UNEVEN, ops=[Step(2)]) for onto in ("same", "fewer", "more")),
    Redistributed(layout="rows", onto="same", ops=[Step()], **TWO_GROUPS),
    on_ranks=True,
)
def dcp_resume(subject: Subject, case: Redistributed) -> None:
    """Round-trips through `torch.distributed.checkpoint`, also into another world size."""
    if not (case := case.effective()).onto:
        return play(subject, case)
    size = subject.world_size
    savers, loaders = size - (case.onto == "more"), size - (case.onto == "fewer")
    groups = {ranks: hardware.subgroup(tuple(range(ranks))) for ranks in (size, size - 1)}

    def trained_on(ranks: int, folder: str) -> Twins:
        twins = Twins(subject, case, ranks=ranks).construct().play([*case.ops, Step()])
        twins.theirs.names |= {"dcp": dcp, "folder": folder, "group": groups[ranks]}
        return twins

    with tempfile.TemporaryDirectory() as folder:
        expected: list[Any] = [None]
        if subject.rank < savers:
            saver = trained_on(savers, folder)
            saver.theirs.run(
                "dcp.save({'optimizer': optimizer.state_dict()}, checkpoint_id=folder, process_group=group)"
            )
            expected = [_gathered(saver.plain)]
        dist.broadcast_object_list(expected, src=0)
        _share_files(Path(folder))
        if subject.rank < loaders:
            loader = trained_on(loaders, folder)
            loader.restart()
            loader.stray()
            loader.theirs.run("checkpoint = {'optimizer': optimizer.state_dict()}")
            loader.theirs.run("dcp.load(checkpoint, checkpoint_id=folder, process_group=group)")
            # What dcp.load wrote in place must not hide a load_state_dict that does nothing.
            loader.theirs.run("checkpoint = cloned(checkpoint['optimizer'])")
            loader.stray()
            loader.load()
            _scatter(expected[0], loader.plain)
            loader.compare_loaded()
            loader.play([Step(2)])


def _gathered(side: Side) -> dict[tuple[str, str], torch.Tensor]:
    states = side.state().items()
    return {(name, key): whole(v).cpu() for name, state in states for key, v in state.items() if isinstance(v, DTensor)}


def _scatter(values: dict[tuple[str, str], torch.Tensor], side: Side) -> None:
    """Another sharding may round differently, so the judge takes over the very numbers that were saved."""
    for (name, key), value in values.items():
        side.optimizer.state[side.params[name]][key] = like(side.params[name], value.to(side["device"]))
