"""DeepSpeed 0.20.3: a rank loads another rank's ZeRO file with no error, and the weights become wrong.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_exchanged_shards.py STAGE
"""

import importlib
import shutil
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
    model.weight.data = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.0), config=CONFIG)[0]


def step(one: deepspeed.DeepSpeedEngine) -> None:
    one.backward(one(torch.ones(4)).sum())
    one.step()


folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
dist.broadcast_object_list(folder)
step(saver := engine())
saver.save_checkpoint(folder[0], tag="tag")
if dist.get_rank() == 0:
    shutil.copy(*(f"{folder[0]}/tag/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)))
dist.barrier()
(loader := engine()).load_checkpoint(folder[0])
step(loader)  # with lr=0, so no weight should change
with deepspeed.zero.GatheredParameters(loader.module.weight):
    found = loader.module.weight[0].tolist()
assert found == [1, 2, 3, 4], f"saved [1, 2, 3, 4], and went on with {found}"
