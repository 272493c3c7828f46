"""torch 2.13.0: `set_optimizer_state_dict` drops the saved state of a parameter that is frozen at the time of the load.

The load is strict and raises nothing. A layer that is unfrozen later goes on without its momentum.

    python dcp_drops_frozen_state.py
"""

import copy

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1)).backward()
optimizer.step()
checkpoint = copy.deepcopy(get_optimizer_state_dict(model, optimizer))

model.bias.requires_grad_(False)
set_optimizer_state_dict(model, optimizer, checkpoint)
assert model.bias in optimizer.state, f"the checkpoint has state for {list(checkpoint['state'])}, and the bias got none"
