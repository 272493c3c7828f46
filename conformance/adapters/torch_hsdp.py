"""`torch-fsdp2` on a mesh of replicas by shards: 2 by 2 on 4 ranks, and only replicas on 2 or 3."""

import torch.distributed as dist
from torch import nn

from reference import Recipe

from ..ranks import hardware
from .torch_fsdp2 import Trainer


def make_trainer(model: nn.Module, recipe: Recipe) -> Trainer:
    ranks = dist.get_world_size()
    replicas = next((divisor for divisor in range(2, ranks) if ranks % divisor == 0), ranks)
    return Trainer(model, recipe, hardware.mesh((replicas, ranks // replicas), ("replicate", "shard")))
