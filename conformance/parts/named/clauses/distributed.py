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
from ..comparisons import compare_after_load
from ..helpers import laid_out_like
from ..judge import run_and_compare, run_operations
from ..operations import Resume, Step
from ..pair import OptimizerPair
from ..side import OptimizerSide

FullState = dict[tuple[str, str], torch.Tensor]  # by the parameter's name and the state's key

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
    run_and_compare(subject, case)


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
    case = case.effective()
    if not case.onto:
        run_and_compare(subject, case)
        return
    size = subject.world_size
    saving_ranks, loading_ranks = size, size
    if case.onto == "more":
        saving_ranks -= 1
    elif case.onto == "fewer":
        loading_ranks -= 1
    process_groups = {ranks: hardware.subgroup(tuple(range(ranks))) for ranks in (size, size - 1)}

    def trained_on(ranks: int, folder: str) -> OptimizerPair:
        pair = OptimizerPair(subject, case, ranks)
        pair.build_tested()
        run_operations(pair, [*case.ops, Step()])
        pair.tested.names.update(dcp=dcp, folder=folder, group=process_groups[ranks])
        return pair

    with tempfile.TemporaryDirectory() as folder:
        saved: list[Any] = [None]
        if subject.rank < saving_ranks:
            saver = trained_on(saving_ranks, folder)
            saver.tested.run(
                "dcp.save({'optimizer': optimizer.state_dict()}, checkpoint_id=folder, process_group=group)"
            )
            saved = [_gather_state(saver.plain)]
        dist.broadcast_object_list(saved, src=0)
        _share_files(Path(folder))
        if subject.rank < loading_ranks:
            loader = trained_on(loading_ranks, folder)
            _restart_from_dcp(loader)
            # Another sharding may round differently, so the plain optimizer takes over the numbers that were saved.
            _scatter_state(saved[0], loader.plain)
            compare_after_load(loader)
            run_operations(loader, [Step(2)])


def _restart_from_dcp(pair: OptimizerPair) -> None:
    pair.restart()
    pair.perturb_optimizer_state()
    pair.tested.run("checkpoint = {'optimizer': optimizer.state_dict()}")
    pair.tested.run("dcp.load(checkpoint, checkpoint_id=folder, process_group=group)")
    # What dcp.load wrote in place must not hide a load_state_dict that does nothing.
    pair.tested.run("checkpoint = cloned(checkpoint['optimizer'])")
    pair.perturb_optimizer_state()
    pair.load()


def _gather_state(side: OptimizerSide) -> FullState:
    full = {}
    for name, state in side.state_by_name().items():
        for key, value in state.items():
            if isinstance(value, DTensor):
                full[name, key] = whole(value).cpu()
    return full


def _scatter_state(full: FullState, side: OptimizerSide) -> None:
    for (name, key), value in full.items():
        param = side.params[name]
        side.optimizer.state[param][key] = laid_out_like(param, value.to(side["device"]))
