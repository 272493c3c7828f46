"""fairscale 0.4.13: with the default buckets of `ShardedDataParallel`, `optimizer.zero_grad()` ends all averaging.

Each `.grad` is made a view of a bucket once. Since torch 2.0, `zero_grad()` sets it to None, so backward writes into
new tensors, and the buckets are reduced without them. The wrapper's own `zero_grad()` is safe.

    torchrun --nproc-per-node 2 fairscale_zero_grad.py [wrapper]
"""

import sys

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS

dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
torch.nn.init.zeros_(model.weight)
optimizer = OSS(list(model.parameters()), torch.optim.SGD, lr=1.0)
wrapper = ShardedDataParallel(model, optimizer)
clear_gradients = wrapper.zero_grad if "wrapper" in sys.argv else optimizer.zero_grad

for _ in range(2):
    clear_gradients()
    wrapper(torch.tensor([1.0 if dist.get_rank() == 0 else 3.0])).sum().backward()
    optimizer.step()
found = model.weight.item()
dist.destroy_process_group()
assert found == -4.0, f"two steps with a mean gradient of 2.0 lead to -4.0, and the weight is {found}"
