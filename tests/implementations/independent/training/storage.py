"""A checkpoint: a file for each rank, one for what they have in common, and a manifest with the digests of both."""

import hashlib
import io
import json

import torch
import torch.distributed as dist

from .collectives import together

MANIFEST = "manifest.json"
COMMON = "common.pt"


def shard_names(world_size):
    return [f"rank-{rank}.pt" for rank in range(world_size)]


def digest(data):
    return hashlib.sha256(data).hexdigest()


def write(folder, shard, common, device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    names = shard_names(world_size)
    with together("write its part of the checkpoint", device):
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(shard, folder / names[rank])
        if rank == 0:
            torch.save(common, folder / COMMON)
    # Last, so that a save which was interrupted is refused.
    with together("write the manifest", device):
        if rank == 0:
            digests = {name: digest((folder / name).read_bytes()) for name in [COMMON, *names]}
            (folder / MANIFEST).write_text(json.dumps({"world_size": world_size, "digests": digests}))


def read_file(folder, name, manifest):
    data = (folder / name).read_bytes()
    if digest(data) != manifest["digests"][name]:
        raise ValueError(f"{folder / name} is not the file that the manifest lists; use another checkpoint")
    # A scheduler's state may hold any object.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def read(folder):
    """Every rank reads every shard, since what it owns now may have been anyone's."""
    manifest = json.loads((folder / MANIFEST).read_text())
    shards = [read_file(folder, name, manifest) for name in shard_names(manifest["world_size"])]
    return shards, read_file(folder, COMMON, manifest)
