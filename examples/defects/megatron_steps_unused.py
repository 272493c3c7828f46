"""megatron-core 0.16.1: a parameter that no rank used has a `main_grad` of zero, so the optimizer steps it.

`torch.optim` and PyTorch's DDP leave it alone. Here weight decay and momentum go on.

    torchrun --nproc-per-node 2 megatron_steps_unused.py
"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

torch.cuda.current_device = lambda: "cpu"  # to run without a GPU
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
config = TransformerConfig(num_layers=1, num_attention_heads=1)

model = torch.nn.Linear(2, 2)
model.spare = torch.nn.Parameter(torch.ones(2))
wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
wrapped(torch.ones(2)).sum().backward()
wrapped.finish_grad_sync()
for param in model.parameters():  # as in FP32Optimizer.prepare_grads, which needs CUDA
    param.grad = param.main_grad
torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5).step()
assert model.spare.tolist() == [1.0, 1.0], f"the unused parameter went from 1.0 to {model.spare.tolist()}"
