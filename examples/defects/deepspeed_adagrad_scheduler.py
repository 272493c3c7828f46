"""DeepSpeed 0.20.3: with `torch.optim.Adagrad`, the scheduler has no effect after `load_checkpoint`.

ZeRO builds a second Adagrad over the same groups, and the scheduler keeps the first. The load gives the second new
groups, so its rate stays at the saved value.

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_adagrad_scheduler.py STAGE
"""

import importlib
import sys
import tempfile

import deepspeed
import torch
import torch.distributed as dist

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # spares minutes of compiling on the CPU
dist.init_process_group("gloo")
ZERO = {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000}
CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": ZERO}


def engine() -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=CONFIG)[0]


def train(one: deepspeed.DeepSpeedEngine, steps: int) -> float:
    for _ in range(steps):
        one.backward(one(torch.ones(4)).sum())
        one.step()
    with deepspeed.zero.GatheredParameters(one.module.weight):
        return one.module.weight[0, 0].item()


folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
dist.broadcast_object_list(folder)
train(unbroken := engine(), 1)
unbroken.save_checkpoint(folder[0])
(resumed := engine()).load_checkpoint(folder[0])
expected, found = train(unbroken, 3), train(resumed, 3)
assert found == expected, f"the resumed run ends at {found:.4f}, and the unbroken one at {expected:.4f}"
