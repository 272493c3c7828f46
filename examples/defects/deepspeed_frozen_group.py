"""DeepSpeed 0.20.3: `initialize` raises IndexError if all parameters of one group are frozen.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_frozen_group.py STAGE    # 1 or 2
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
model.bias.requires_grad_(False)
optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}])
deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
