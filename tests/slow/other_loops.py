"""Correct loops that are built on other parts of torch."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from .. import loops
from ..loops import Loop


class Zero(Loop):
    def optimize(self):
        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=0.01)

    def save(self, folder):
        self.optimizer.consolidate_state_dict()
        super().save(folder)


class FlatShards(Loop):
    save = load = None

    def wrap(self):
        return Fsdp(self.model, device_id=torch.device("cpu"), use_orig_params=True)

    def network(self):
        torch.manual_seed(0)
        return super().network()

    def step(self, batches):
        self.optimizer.zero_grad()
        self.accumulate(batches)
        self.optimizer.step()

    def weights(self):
        with Fsdp.summon_full_params(self.called):
            return {name: one.clone() for name, one in self.model.named_parameters()}


class ShardedInBfloat16(loops.Sharded):
    def wrap(self):
        mesh, policy = init_device_mesh("cpu", (self.setup.world_size,)), MixedPrecisionPolicy(torch.bfloat16)
        return fully_shard(self.model, mesh=mesh, mp_policy=policy)


class WeightsInBfloat16(Loop):
    def network(self):
        return super().network().bfloat16()

    optimize = loops.AdamUnderAutocast.optimize


class Compiled(loops.AdamUnderAutocast):
    def wrap(self):
        return torch.compile(super().wrap(), backend="eager")

    def network(self):
        return nn.Sequential(nn.Embedding(13, 8), nn.Dropout(0.1), nn.Linear(8, 13))


class ScaledInFloat16(Loop):
    def __init__(self, setup):
        super().__init__(setup)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def optimize(self):
        return torch.optim.AdamW(self.model.parameters(), fused=True)

    def step(self, batches):
        self.optimizer.zero_grad()
        for piece in batches:
            with torch.autocast("cpu", torch.float16):
                loss = self.loss(piece) / len(batches)
            self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def parts(self):
        return [self.model, self.optimizer, self.scaler]


class LazyAndRecurrent(Loop):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(13, 8, sparse=True), nn.LazyLinear(13)
            self.lstm = nn.LSTM(8, 8, 2, dropout=0.3, batch_first=True)
            self(torch.zeros(1, 1, dtype=torch.long))

        def forward(self, ids):
            return self.head(self.lstm(self.embed(ids))[0])

    network = Network

    def step(self, batches):
        self.optimizer.zero_grad()
        self.optimizer.step(lambda: self.accumulate(batches))
        self.scheduler.step()


class AveragesItsStatistics(loops.Averaged):
    def network(self):
        return nn.Sequential(nn.Embedding(13, 8), nn.BatchNorm1d(4), nn.Linear(8, 13))


ALL = [
    Zero,
    FlatShards,
    ShardedInBfloat16,
    WeightsInBfloat16,
    Compiled,
    ScaledInFloat16,
    LazyAndRecurrent,
    AveragesItsStatistics,
]
