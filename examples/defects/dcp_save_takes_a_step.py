"""torch 2.13.0: saving before the first step changes the run.

`get_optimizer_state_dict` creates missing state by a step with lr=0 and gradients of zero, and leaves that step in the
optimizer. Adam then counts it in its bias correction.

    python dcp_save_takes_a_step.py
"""

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict


def first_update(save: bool) -> float:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    if save:
        get_optimizer_state_dict(model, optimizer)
    model(torch.ones(1)).backward()
    optimizer.step()
    return model.weight.item()


expected, found = first_update(save=False), first_update(save=True)
assert found == expected, f"the first update is {found:.4f} after a save, and {expected:.4f} without"
