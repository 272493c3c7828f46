"""accelerate 1.16.0: `load_state` takes the model of one save and the optimizer of another.

A save into a used folder that is interrupted between the two files leaves that.

    python accelerate_mixes_saves.py
"""

import shutil
import tempfile

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(1, 1, bias=False)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
with tempfile.TemporaryDirectory() as folder:
    for step in (1, 2):
        accelerator.backward(model(torch.ones(1)).sum())
        optimizer.step()
        accelerator.save_state(f"{folder}/{step}")
    shutil.copy(f"{folder}/1/optimizer.bin", f"{folder}/2")
    accelerator.load_state(f"{folder}/2")
found = optimizer.state[model.weight]["step"]
assert found == 2, f"loaded the model of step 2 and the optimizer of step {found:.0f}, with no error"
