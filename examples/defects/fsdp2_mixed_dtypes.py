"""torch 2.13.0: in 16 bits, FSDP2 raises at the end of an accumulation if a parameter is unused.

The accumulated gradients are in `reduce_dtype`, and the zeros for the unused parameter are in `param_dtype`.

    torchrun --nproc-per-node 1 fsdp2_mixed_dtypes.py
"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

model = torch.nn.Linear(2, 2)
model.spare = torch.nn.Parameter(torch.ones(2))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
sharded = fully_shard(model, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
sharded.set_reduce_scatter_unused_params(True)
for is_last in (False, True):
    sharded.set_requires_gradient_sync(is_last)
    model(torch.ones(2)).sum().backward()
torch.distributed.destroy_process_group()
