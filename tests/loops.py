"""Training loops for the tests of `check_training`. `Loop` is correct, and each subclass changes one thing."""

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


@dataclass(frozen=True)
class Tokens:
    ids: torch.Tensor
    labels: torch.Tensor


def batch(step, rows=12):
    return Tokens(torch.randint(13, (rows, 4)), torch.randint(13, (rows, 4)))


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    return nn.Sequential(nn.Embedding(13, 8), layer, nn.Linear(8, 13))


class Loop:
    """DDP, accumulation, clipping and a schedule."""

    def __init__(self, setup):
        self.setup, self.model = setup, self.network()
        self.called = self.wrap()
        self.optimizer = self.optimize()
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))

    def network(self):
        return transformer()

    def wrap(self):
        return DistributedDataParallel(self.model)

    def optimize(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def loss(self, piece):
        return nn.functional.cross_entropy(self.called(piece.ids).flatten(0, 1).float(), piece.labels.flatten())

    def accumulate(self, batches):
        for piece in batches:
            (self.loss(piece) / len(batches)).backward()

    def step(self, batches):
        self.optimizer.zero_grad()
        self.accumulate(batches)
        nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
        self.optimizer.step()
        self.scheduler.step()

    def weights(self):
        return self.model.state_dict()

    def parts(self):
        return [self.model, self.optimizer, self.scheduler]

    def save(self, folder):
        if self.setup.rank == 0:
            torch.save([part.state_dict() for part in self.parts()], folder / "state.pt")

    def load(self, folder):
        for part, state in zip(self.parts(), torch.load(folder / "state.pt"), strict=True):
            part.load_state_dict(state)


# Correct, and built otherwise


class AdamUnderAutocast(Loop):
    def optimize(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def loss(self, piece):
        with torch.autocast("cpu", torch.bfloat16):
            return super().loss(piece)


class ByHand(Loop):
    def wrap(self):
        for parameter in self.model.parameters():
            dist.broadcast(parameter.data, 0)
        return self.model

    def accumulate(self, batches):
        super().accumulate(batches)
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.setup.world_size


class Compressed(Loop):
    def wrap(self):
        called = super().wrap()
        called.register_comm_hook(None, fp16_compress_hook)
        return called


class Averaged(Loop):
    def __init__(self, setup):
        super().__init__(setup)
        self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.8))

    def step(self, batches):
        super().step(batches)
        self.average.update_parameters(self.model)

    def weights(self):
        return super().weights() | self.average.state_dict()

    def parts(self):
        return [*super().parts(), self.average]


class Sharded(Loop):
    """FSDP2 and AdamW, with a distributed checkpoint."""

    def wrap(self):
        mesh = init_device_mesh("cpu", (self.setup.world_size,))
        fully_shard(self.model[1], mesh=mesh)
        return fully_shard(self.model, mesh=mesh)

    optimize = AdamUnderAutocast.optimize

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])


class CountsInItsClass(Loop):
    """Right in a process of its own, as in a real job."""

    built = 0

    def network(self):
        type(self).built += 1
        torch.manual_seed(self.built)
        return super().network()


class Overflows(Loop):
    """Stands for a loss scale that float16 holds on the whole batch, and not on a piece: the step is then skipped."""

    def loss(self, piece):
        return nn.functional.cross_entropy(self.called(piece.ids).flatten(0, 1).half().float(), piece.labels.flatten())

    def step(self, batches):
        if len(batches[0].ids) == 12:
            super().step(batches)


class Dropout(Loop):
    def network(self):
        return transformer(dropout=0.2)


class OwnFiles(Loop):
    def save(self, folder):
        torch.save([part.state_dict() for part in self.parts()], folder / f"{self.setup.rank}.pt")

    def load(self, folder):
        for part, state in zip(self.parts(), torch.load(folder / f"{self.setup.rank}.pt"), strict=True):
            part.load_state_dict(state)


# Faulty


class SumsMicroBatches(Loop):
    def accumulate(self, batches):
        super().accumulate(batches)
        for parameter in self.model.parameters():
            parameter.grad *= len(batches)


class SumsUnderAutocast(SumsMicroBatches):
    def loss(self, piece):
        with torch.autocast("cpu", torch.bfloat16):
            return super().loss(piece)


class NeverAveraged(Loop):
    wrap = ByHand.wrap


class LastMicroBatchStaysLocal(Loop):
    def accumulate(self, batches):
        for number, piece in enumerate(batches):
            with self.called.no_sync() if number else nullcontext():
                (self.loss(piece) / len(batches)).backward()


class SchedulesByRank(Loop):
    def step(self, batches):
        super().step(batches)
        for _ in range(1, self.setup.world_size):
            self.scheduler.step()


class LosesScheduler(Loop):
    def parts(self):
        return super().parts()[:2]


class LosesAverage(Averaged):
    def parts(self):
        return super().parts()[:3]


class RoundsMomentum(Loop):
    """By less than round-off, which only a comparison to the bit shows."""

    def load(self, folder):
        super().load(folder)
        for state in self.optimizer.state.values():
            state["momentum_buffer"].mul_(1 + 2**-22)


class SavesInTheOrderOfASet(Loop):
    def optimize(self):
        named = dict(self.model.named_parameters())
        return torch.optim.SGD([named[name] for name in set(named) if "norm" in name], lr=0.1, momentum=0.9)


class SavingResets(Loop):
    def save(self, folder):
        self.optimizer.state.clear()
        super().save(folder)


class ForgetsTheFirstResume(Loop):
    """It saves how many steps this process took, and not how many there were."""

    taken = 0

    def step(self, batches):
        super().step(batches)
        self.taken += 1

    def save(self, folder):
        self.scheduler.last_epoch, true = self.taken, self.scheduler.last_epoch
        super().save(folder)
        self.scheduler.last_epoch = true


class RescalesOnAnotherSize(Loop):
    def save(self, folder):
        super().save(folder)
        (folder / f"size-{self.setup.world_size}").touch()

    def load(self, folder):
        super().load(folder)
        if not (folder / f"size-{self.setup.world_size}").exists():
            self.optimizer.state.clear()


class OneRankFails(Loop):
    def __init__(self, setup, how):
        super().__init__(setup)
        self.how = {"raises": lambda: 1 / 0, "crashes": lambda: os._exit(3), "hangs": lambda: time.sleep(600)}[how]

    def step(self, batches):
        if self.setup.rank == 1:
            self.how()
        super().step(batches)
