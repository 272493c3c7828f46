"""The run that the checkpoints beside this file come from.

They were written under the release 02aaae1, by `torchrun --nproc-per-node 2 run.py`. It saves after three steps, of
which the second overflows, and `later.pt` has each rank's model after three more.
"""

from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import reference

HERE = Path(__file__).parent
SCHEDULERS = {
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=10),
    # That release could save a rate from NumPy, and not load it.
    "numpy": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: numpy.float32(1) / (1 + step)),
}


def build(name, seed):
    torch.manual_seed(seed + dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 1))
    recipe = reference.Recipe(
        lambda model, batch: model(batch).float().square().mean() / 64,
        optimizer=torch.optim.AdamW,
        options={"lr": 0.05},
        groups=[{"params": ["3.weight", "0.weight"]}, {"params": ["1.weight", "1.bias", "3.bias"], "weight_decay": 0}],
        scheduler=SCHEDULERS[name],
        max_grad_norm=0.01,
        micro_batches=2,
        precision="float16",
    )
    return reference.make_trainer(model, recipe)


def train(trainer, steps):
    for step in steps:
        # The batches come from the global generator, so they are right only if that is restored.
        trainer.step([torch.randn(6, 3), torch.randn(6, 3)] if step != 1 else overflowing(trainer))


def overflowing(trainer):
    def once(gradient):
        hook.remove()
        return gradient * torch.inf

    hook = trainer.model[3].bias.register_hook(once)
    return [torch.randn(6, 3), torch.randn(6, 3)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    later = {}
    for name in SCHEDULERS:
        trainer = build(name, seed=0)
        train(trainer, range(3))
        trainer.save(HERE / name)
        train(trainer, range(3, 6))
        later[name] = [None, None]
        dist.all_gather_object(later[name], trainer.model.state_dict())
    if dist.get_rank() == 0:
        torch.save(later, HERE / "later.pt")
    dist.destroy_process_group()
