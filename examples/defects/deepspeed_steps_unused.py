"""DeepSpeed 0.20.3: ZeRO steps a parameter that no rank used, which `torch.optim` and DDP leave alone.

It gets a gradient of zero, so weight decay and momentum go on.

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_steps_unused.py STAGE
"""

import importlib
import sys

import deepspeed
import torch
import torch.distributed as dist

importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # spares minutes of compiling on the CPU
dist.init_process_group("gloo")
ZERO = {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000}
CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": ZERO}

model = torch.nn.Linear(2, 2)
model.spare = torch.nn.Parameter(torch.ones(2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
engine.backward(engine(torch.ones(2)).sum())
engine.step()
with deepspeed.zero.GatheredParameters(model.spare):
    found = model.spare.tolist()
assert found == [1.0, 1.0], f"the unused parameter went from 1.0 to {found}"
