"""DeepSpeed 0.20.3: layers exchange their weights if a model declares them in another order than at the save.

The names and shapes are the same, and the load is strict. ZeRO restores its flat float32 copy by position.

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_reorder.py STAGE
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
VALUES = {"a": 1.0, "b": 2.0}


def engine(order: str) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Sequential()
    for name in order:
        model.add_module(name, torch.nn.Linear(2, 2, bias=False))
        torch.nn.init.constant_(model[-1].weight, VALUES[name])
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.0), config=CONFIG)[0]


def step(one: deepspeed.DeepSpeedEngine) -> None:
    one.backward(one(torch.ones(2)).sum())
    one.step()


folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
dist.broadcast_object_list(folder)
step(saver := engine("ab"))
saver.save_checkpoint(folder[0])
(loader := engine("ba")).load_checkpoint(folder[0])
step(loader)  # with lr=0, so no weight should change
with deepspeed.zero.GatheredParameters(list(loader.parameters())):
    found = {name: getattr(loader.module, name).weight[0, 0].item() for name in "ab"}
assert found == VALUES, f"saved {VALUES}, and went on with {found}"
