"""torch 2.13.0: with `set_reduce_scatter_unused_params`, FSDP2 steps a parameter that no rank used.

Its documentation likens it to DDP's `find_unused_parameters`, which leaves that gradient None. Here it is zero, so
weight decay and momentum go on.

    torchrun --nproc-per-node 2 fsdp2_steps_unused.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

model = torch.nn.Linear(2, 2)
model.spare = torch.nn.Parameter(torch.ones(2))
fully_shard(model, mesh=init_device_mesh("cpu", (2,))).set_reduce_scatter_unused_params(True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
model(torch.ones(2)).sum().backward()
optimizer.step()
found = model.spare.full_tensor().tolist()
dist.destroy_process_group()
assert found == [1.0, 1.0], f"the unused parameter went from 1.0 to {found}"
