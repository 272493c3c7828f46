"""Loops whose faults lie in seeds, state and restarts, and correct ones that look faulty. `Loop` is correct."""

import os
import random

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import linear, mse_loss
from torch.nn.parallel import DistributedDataParallel


def batch(step):
    return torch.randn(12, 4), torch.randn(12, 1)


class Loop:
    def __init__(self, setup):
        self.setup, self.model = setup, self.make_model()
        self.called = self.wrap()
        self.optimizer = self.make_optimizer()

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def wrap(self):
        return DistributedDataParallel(self.model)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def loss(self, inputs, targets):
        return mse_loss(self.called(inputs), targets) / self.setup.micro_batches

    def step(self, batches):
        self.optimizer.zero_grad()
        for inputs, targets in batches:
            self.loss(inputs, targets).backward()
        self.update()

    def update(self):
        self.optimizer.step()

    def weights(self):
        return self.model.state_dict()

    def parts(self):
        return [self.model, self.optimizer]

    def save(self, folder):
        if self.setup.rank == 0:
            torch.save([part.state_dict() for part in self.parts()], folder / "state.pt")

    def load(self, folder):
        for part, state in zip(self.parts(), torch.load(folder / "state.pt"), strict=True):
            part.load_state_dict(state, **({"strict": False} if isinstance(part, nn.Module) else {}))


class SchedulerNotSaved(Loop):
    """Its first decay comes after the check's last step."""

    def __init__(self, setup):
        super().__init__(setup)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 30)

    def update(self):
        super().update()
        self.scheduler.step()


class NoFirstBroadcast(Loop):
    """Nobody seeds, so under torchrun each rank trains other weights."""

    def wrap(self):
        return self.model

    def update(self):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.setup.world_size
        super().update()


class NoiseByRank(Loop):
    """Each rank seeds itself and then adds its own noise to the gradients, so the ranks drift."""

    def __init__(self, setup):
        super().__init__(setup)
        torch.manual_seed(1234 + setup.rank)

    def update(self):
        for parameter in self.model.parameters():
            parameter.grad += 0.01 * torch.randn_like(parameter)
        super().update()


class PrefixOnSeveralRanks(Loop):
    """A checkpoint of several ranks has the prefix `module.`, and restores nothing on one."""

    def wrap(self):
        return super().wrap() if self.setup.world_size > 1 else self.model

    def parts(self):
        return [self.called, self.optimizer]


class SumUnderAdam(Loop):
    """The gradient grows with the micro-batches. Adam hides it in the weights, until someone clips."""

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters())

    def loss(self, inputs, targets):
        return mse_loss(self.called(inputs), targets)


class HeadLeftOut(Loop):
    """A second head is trained outside DDP and outside the checkpoint, and weights() does not list it."""

    def __init__(self, setup):
        super().__init__(setup)
        self.head = nn.Linear(4, 1)
        self.optimizer.add_param_group({"params": self.head.parameters()})

    def loss(self, inputs, targets):
        return super().loss(inputs, targets) + mse_loss(self.head(inputs), targets) / self.setup.micro_batches


class SomeRanksRefuse(Loop):
    """From 2 ranks to 3, rank 2 raises while the others wait for ever."""

    def save(self, folder):
        torch.save(self.model.state_dict(), folder / f"{self.setup.rank}.pt")

    def load(self, folder):
        self.model.load_state_dict(torch.load(folder / f"{self.setup.rank}.pt"))
        dist.barrier()


class DropoutAndBatchNorm(Loop):
    def make_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))


class SumWithDropout(DropoutAndBatchNorm):
    def loss(self, inputs, targets):
        return mse_loss(self.called(inputs), targets)


class Denoising(Loop):
    """It draws noise for each row, as a diffusion model does."""

    def __init__(self, setup):
        super().__init__(setup)
        torch.manual_seed(1234 + setup.rank)

    def loss(self, inputs, targets):
        return super().loss(inputs + torch.rand(len(inputs), 1) * torch.randn_like(inputs), targets)


class RestoresGeneratorLate(DropoutAndBatchNorm):
    """It sets the generator in its first step after a load, as the Trainer of transformers does."""

    generator = None

    def step(self, batches):
        if self.generator is not None:
            torch.set_rng_state(self.generator)
            self.generator = None
        super().step(batches)

    def save(self, folder):
        super().save(folder)
        torch.save(torch.get_rng_state(), folder / f"generator-{self.setup.rank}.pt")

    def load(self, folder):
        super().load(folder)
        if (file := folder / f"generator-{self.setup.rank}.pt").exists():
            self.generator = torch.load(file)


class AutocastUnseen(Loop):
    """It computes in bfloat16, and no module returns such a tensor. The same happens under torch.compile."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def forward(self, inputs):
            with torch.autocast("cpu", torch.bfloat16):
                return linear(inputs, self.layer.weight, self.layer.bias).float()

    def make_model(self):
        return self.Model()


class ReducesInBfloat16(Loop):
    def wrap(self):
        for parameter in self.model.parameters():
            dist.broadcast(parameter.data, 0)
        return self.model

    def update(self):
        for parameter in self.model.parameters():
            all_reduce(share := (parameter.grad / self.setup.world_size).bfloat16())
            parameter.grad.copy_(share)
        super().update()


class FunctionalGradients(ReducesInBfloat16):
    """No optimizer and no backward."""

    def step(self, batches):
        def loss(weights):
            losses = [mse_loss(torch.func.functional_call(self.model, weights, x), y) for x, y in batches]
            return sum(losses) / len(batches)

        for name, gradient in torch.func.grad(loss)(dict(self.weights())).items():
            dist.all_reduce(gradient)
            self.weights()[name].sub_(0.1 * gradient / self.setup.world_size)


# Others of those kinds


class OwnSchedulerNotSaved(SchedulerNotSaved):
    class Decay:
        def __init__(self, optimizer):
            self.optimizer, self.steps = optimizer, 0

        def step(self):
            self.steps += 1
            self.optimizer.param_groups[0]["lr"] = 0.1 if self.steps < 900 else 0.01

    def __init__(self, setup):
        super().__init__(setup)
        self.scheduler = self.Decay(self.optimizer)


class SchedulerOnlyOnRank0(SchedulerNotSaved):
    def load(self, folder):
        super().load(folder)
        if self.setup.rank == 0:
            self.scheduler.load_state_dict(torch.load(folder / "scheduler.pt"))

    def save(self, folder):
        super().save(folder)
        if self.setup.rank == 0:
            torch.save(self.scheduler.state_dict(), folder / "scheduler.pt")


class ScalerNotSaved(Loop):
    def __init__(self, setup):
        super().__init__(setup)
        self.scaler = torch.amp.GradScaler("cpu")

    def loss(self, inputs, targets):
        return self.scaler.scale(super().loss(inputs, targets))

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class UnlistedAverageNotSaved(Loop):
    def __init__(self, setup):
        super().__init__(setup)
        self.average = torch.optim.swa_utils.AveragedModel(self.model)

    def update(self):
        super().update()
        self.average.update_parameters(self.model)


class CountLostBehindDropout(DropoutAndBatchNorm):
    steps = 0

    def loss(self, inputs, targets):
        return super().loss(inputs, targets) * min(1, self.steps / 100)

    def step(self, batches):
        self.steps += 1
        super().step(batches)


class MuonStateNotSaved(Loop):
    def make_optimizer(self):
        return torch.optim.Muon([self.model[0].weight, self.model[2].weight], lr=0.02)

    def parts(self):
        return [self.model]


class MeanOfMeansUnderWarmUp(Loop):
    """The first update has a rate of zero, so only its gradient shows the fault."""

    def __init__(self, setup):
        super().__init__(setup)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: step / 10)

    def loss(self, inputs, targets):
        kept = (inputs[:, :1] > -0.5).float()
        return ((self.called(inputs) - targets).square() * kept).sum() / (kept.sum() + 1e-6) / self.setup.micro_batches

    def update(self):
        super().update()
        self.scheduler.step()


class SumBehindClipping(Loop):
    """The clipping is always active, so the optimizer gets the right gradient until the norm falls."""

    def loss(self, inputs, targets):
        return mse_loss(self.called(inputs), targets)

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1e-3)
        super().update()


class RunningBufferNamedWeight(NoiseByRank):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.zeros(8, 4))

        def forward(self, inputs):
            self.weight += inputs.detach().mean()
            return inputs

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 8, bias=False), self.Counter(), nn.Linear(8, 1, bias=False))


class SumBesideARunningBuffer(Loop):
    Counter, make_model = RunningBufferNamedWeight.Counter, RunningBufferNamedWeight.make_model
    loss = SumUnderAdam.loss


class FailsOnce(Loop):
    """In its second run on two ranks."""

    def __init__(self, setup, folder, crashes):
        super().__init__(setup)
        self.fails, self.crashes = False, crashes
        if setup.rank == 1:
            runs = len(list(folder.iterdir()))
            (folder / str(runs)).touch()
            self.fails = runs == 1

    def update(self):
        if self.fails and self.crashes:
            os._exit(3)
        assert not self.fails, "once"
        super().update()


class RateMakesUpForTheSum(Loop):
    loss = SumUnderAdam.loss

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1 / self.setup.micro_batches)


class ReducesInsideTheStep(ReducesInBfloat16):
    class Averaging(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                dist.all_reduce(parameter.grad)
                parameter.data -= 0.1 * parameter.grad / dist.get_world_size()

    def make_optimizer(self):
        return self.Averaging(self.model.parameters(), lr=0.1)

    update = Loop.update


class OtherNoise(Denoising):
    """From NumPy, a generator of its own and a distribution, and under activation checkpointing."""

    def loss(self, inputs, targets):
        def noisy(rows):
            return self.called(nn.functional.dropout(rows, 0.5) + torch.distributions.Normal(rows, 0.1).sample())

        generator = torch.Generator().manual_seed(self.setup.rank)
        inputs = inputs + torch.tensor(numpy.random.randn(*inputs.shape), dtype=torch.float32)
        inputs = inputs * torch.randint(1, 4, (len(inputs), 1), generator=generator)
        outputs = torch.utils.checkpoint.checkpoint(noisy, inputs, use_reentrant=False)
        return mse_loss(outputs, targets) / self.setup.micro_batches / 10


class TurnsTF32On(Loop):
    """A matrix product that stands in for a card's: in TF32 its rounding depends on the number of rows."""

    def loss(self, inputs, targets):
        torch.backends.cuda.matmul.allow_tf32 = True
        outputs = self.called(inputs)
        if torch.backends.cuda.matmul.allow_tf32:
            outputs = outputs * (1 + 1e-3 * len(inputs))
        return mse_loss(outputs, targets) / self.setup.micro_batches


class Mixup(Loop):
    def loss(self, inputs, targets):
        order = torch.randperm(len(inputs))
        return super().loss(0.7 * inputs + 0.3 * inputs[order], 0.7 * targets + 0.3 * targets[order])


class SpectralNorm(Loop):
    def make_model(self):
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 1))


class OwnNumPyGenerator(Loop):
    def __init__(self, setup):
        super().__init__(setup)
        self.generator = numpy.random.default_rng(setup.rank)

    def loss(self, inputs, targets):
        return super().loss(inputs + torch.tensor(self.generator.random(inputs.shape, "float32")), targets)


class StartDependsOnTheLayout(Loop):
    def __init__(self, setup):
        torch.manual_seed(setup.world_size)
        super().__init__(setup)


class NumPyGeneratorForEachStep(Loop):
    def loss(self, inputs, targets):
        return super().loss(inputs * float(numpy.random.default_rng(self.setup.rank).random()), targets)


class RandomStateForEachStep(Loop):
    def loss(self, inputs, targets):
        return super().loss(inputs + torch.tensor(numpy.random.RandomState(0).rand(*inputs.shape)).float(), targets)


class MixupByFlipping(Loop):
    def loss(self, inputs, targets):
        return super().loss(0.7 * inputs + 0.3 * inputs.flip(0), 0.7 * targets + 0.3 * targets.flip(0))


class MixupByRolling(Loop):
    def loss(self, inputs, targets):
        return super().loss(0.7 * inputs + 0.3 * inputs.roll(1, 0), 0.7 * targets + 0.3 * targets.roll(1, 0))


class SumBesideAGeneratorForLogging(SumUnderAdam):
    def __init__(self, setup):
        super().__init__(setup)
        self.generator = random.Random(0)

    def update(self):
        self.is_logged = self.generator.random() < 0.1
        super().update()


class SumInARareBranch(Loop):
    def loss(self, inputs, targets):
        loss = super().loss(inputs, targets)
        return loss + self.model[0].weight.square().sum() if random.random() < 0.1 else loss


class RareBranch(Loop):
    def loss(self, inputs, targets):
        return super().loss(-inputs if torch.rand(()) < 0.1 else inputs, targets)


class HookTakesTheMean(Loop):
    loss = SumUnderAdam.loss

    def __init__(self, setup):
        super().__init__(setup)
        self.optimizer.register_step_pre_hook(self.divide)

    def divide(self, optimizer, args, kwargs):
        for parameter in self.model.parameters():
            parameter.grad /= self.setup.micro_batches


class GroupHoldsTheLayout(Loop):
    def make_optimizer(self):
        group = {"params": self.model.parameters(), "rank": self.setup.rank, "world_size": self.setup.world_size}
        return torch.optim.SGD([group], lr=0.1)


class SeedsFromAnUnsavedCount(Loop):
    """After a restart it has other noise, and no wrong number."""

    steps = 0

    def step(self, batches):
        self.steps += 1
        torch.manual_seed(100 * self.steps + self.setup.rank)
        super().step([(inputs + torch.randn_like(inputs), targets) for inputs, targets in batches])


class ClipsLargeShards(Loop):
    """In float32 on the CPU, the norm of a large gradient is not that of its shards."""

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 700), nn.Tanh(), nn.Linear(700, 2000), nn.Linear(2000, 1))

    def wrap(self):
        return fully_shard(self.model)

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        super().update()

    def save(self, folder):
        dcp.save(self.model.state_dict(), checkpoint_id=folder)

    def load(self, folder):
        dcp.load(self.model.state_dict(), checkpoint_id=folder)


class NeverInitialised(Loop):
    def make_model(self):
        model = super().make_model()
        nn.init.constant_(model[2].weight, torch.nan)  # as new memory may hold
        return model
