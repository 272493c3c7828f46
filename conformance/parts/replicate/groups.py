"""The ways in which a case divides the ranks into data-parallel groups."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from conformance.clauses.subject import Subject
from conformance.ranks import hardware

from .cases import SPARSE, Training

# By the value of `Training.groups`: from all ranks to the groups. The names with "mesh" pass a device mesh.
GROUPINGS: dict[str, Callable[[list[int]], list[list[int]]]] = {
    "": lambda ranks: [ranks],
    "world": lambda ranks: [ranks],
    "mesh": lambda ranks: [ranks],
    "alone": lambda ranks: [[rank] for rank in ranks],
    "all-but-first": lambda ranks: [ranks[:1], ranks[1:]],
    "halves": lambda ranks: [ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]],
    "alternate": lambda ranks: [ranks[::2], ranks[1::2]],
    "mesh-columns": lambda ranks: [ranks[::2], ranks[1::2]],
    "mesh-rows": lambda ranks: [ranks[at : at + 2] for at in range(0, len(ranks), 2)],
}


def own_group(subject: Subject, case: Training) -> tuple[list[int], dict[str, Any]]:
    """Collective. The ranks that this one trains with, and the keywords that tell `replicate` so."""
    groups = GROUPINGS[case.groups](list(range(subject.world_size)))
    peers = next(group for group in groups if subject.rank in group)

    backend = None
    has_sparse_gradients = any(block.kind in SPARSE for block in case.blocks)
    if has_sparse_gradients and dist.get_backend() != "gloo":
        backend = "gloo"  # NCCL cannot reduce a sparse tensor, so plain DDP too needs a gloo group
    elif not case.groups:
        return peers, {}
    elif case.groups == "mesh":
        return peers, {"device_mesh": hardware.mesh((subject.world_size,))}
    elif case.groups.startswith("mesh-"):
        mesh = hardware.mesh((subject.world_size // 2, 2), ("columns", "rows"))
        return peers, {"device_mesh": mesh[case.groups.removeprefix("mesh-")]}

    process_groups = {}
    for group in groups:  # every rank takes part in making every group
        process_groups[tuple(group)] = hardware.subgroup(tuple(group), backend)
    return peers, {"process_group": process_groups[tuple(peers)]}
