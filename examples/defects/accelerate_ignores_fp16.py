"""accelerate 1.16.0: on the CPU, `mixed_precision="fp16"` is accepted with no warning, and has no effect.

There is no autocast and no loss scale, so a step with an infinite gradient is not skipped.

    python accelerate_ignores_fp16.py
"""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, mixed_precision="fp16")
model = torch.nn.Linear(1, 1, bias=False)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
accelerator.backward(model(torch.ones(1)).sum() * torch.inf)
optimizer.step()
assert model.weight.isfinite(), f"in {accelerator.mixed_precision}, an overflow made the weight {model.weight.item()}"
