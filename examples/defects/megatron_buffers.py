"""megatron-core 0.16.1: `broadcast_params` leaves out the buffers, which PyTorch's DDP takes from rank 0 too.

With a random buffer, such as a fixed projection, each rank trains another model.

    torchrun --nproc-per-node 2 megatron_buffers.py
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
model.register_buffer("table", torch.tensor(float(dist.get_rank())))
wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
wrapped.broadcast_params()
wrapped(torch.ones(2))
assert model.table.item() == 0, f"rank {dist.get_rank()} has the buffer {model.table.item()}, and rank 0 has 0.0"
