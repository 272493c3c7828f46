"""DeepSpeed 0.20.3: when ranks use different layers, ZeRO averages the gradients of unrelated parameters.

Each rank reduces only the gradients that it has, in its own order. If their sizes differ, gloo aborts the process.

    DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 deepspeed_different_layers.py STAGE    # 1 or 2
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


class Experts(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b = torch.nn.Parameter(torch.zeros(4)), torch.nn.Parameter(torch.zeros(4))

    def forward(self, rank: int) -> torch.Tensor:
        return 2 * self.a.sum() if rank == 0 else 6 * self.b.sum()


model, options = Experts(), {"zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG | options)[0]
engine.backward(engine(dist.get_rank()))
engine.step()
found = [-model.a[0].item(), -model.b[0].item()]
assert found == [1.0, 3.0], f"the mean gradients of a and b are 1.0 and 3.0, and it applied {found}"
