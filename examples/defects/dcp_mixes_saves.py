"""torch 2.13.0: `torch.distributed.checkpoint` loads a folder whose files come from two different saves.

A save into a used folder that is interrupted can leave one. Nothing ties a `.distcp` file to `.metadata`.

    torchrun --nproc-per-node 2 dcp_mixes_saves.py
"""

import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

mesh = init_device_mesh("cpu", (2,))
folders = [Path(tempfile.mkdtemp()) if dist.get_rank() == 0 else Path()]
dist.broadcast_object_list(folders)
folder = folders[0]


def state(value: float) -> dict[str, DTensor]:
    return {"weight": DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)])}


dcp.save(state(1.0), checkpoint_id=folder / "old")
dcp.save(state(2.0), checkpoint_id=folder / "new")
if dist.get_rank() == 0:
    shutil.copy(folder / "old" / "__1_0.distcp", folder / "new")
dist.barrier()
loaded = state(0.0)
dcp.load(loaded, checkpoint_id=folder / "new")
found = loaded["weight"].full_tensor().tolist()
dist.destroy_process_group()
assert len(set(found)) == 1, f"loaded {found} with no error: the saves were all 1.0 and all 2.0"
