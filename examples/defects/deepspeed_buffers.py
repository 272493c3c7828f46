"""DeepSpeed 0.20.3: `initialize` gives all ranks the parameters of rank 0, but not its buffers, as DDP would.

With a random buffer, such as a fixed projection, each rank trains another model.

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_buffers.py STAGE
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
model.register_buffer("table", torch.tensor(float(dist.get_rank())))
engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=CONFIG)[0]
engine(torch.ones(2))
assert model.table.item() == 0, f"rank {dist.get_rank()} has the buffer {model.table.item()}, and rank 0 has 0.0"
