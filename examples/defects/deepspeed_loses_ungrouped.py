"""DeepSpeed 0.20.3: stage 3 does not restore a parameter that needs a gradient but is in no group of the optimizer.

The load is strict and reports success, and the parameter keeps the value that the new model was made with.

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_loses_ungrouped.py 3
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


def engine(bias: float) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.bias, bias)
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam([model.weight]), config=CONFIG)[0]


folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
dist.broadcast_object_list(folder)
engine(bias=1.0).save_checkpoint(folder[0])
(loader := engine(bias=2.0)).load_checkpoint(folder[0])
with deepspeed.zero.GatheredParameters(loader.module.bias):
    found = loader.module.bias.tolist()
assert found == [1.0, 1.0], f"saved a bias of 1.0, and has {found} after the load"
