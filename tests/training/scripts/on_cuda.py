"""Written for CUDA, with no loader. Each rank draws its own windows of a text, and it fetches ahead before it saves."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

rows, fault = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("nccl")
rank, card = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(card)
torch.manual_seed(0)
text = torch.randint(11, (5000,))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)

    def forward(self, tokens, targets=None):
        logits = self.head(self.embed(tokens).cumsum(1).tanh())
        return logits if targets is None else nn.functional.cross_entropy(logits.mT, targets)


def batch(step):
    seed = 100 * (step - first if fault == "same-batches-again" else step) + (0 if fault == "one-seed" else rank)
    starts = torch.randint(len(text) - 9, (rows,), generator=torch.Generator().manual_seed(seed))
    windows = torch.stack([text[start : start + 9] for start in starts]).pin_memory().to(f"cuda:{card}")
    return windows[:, :-1], windows[:, 1:]


net = Model().cuda()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
first = 0
if Path("state.pt").exists():
    *states, first = torch.load("state.pt", map_location=f"cuda:{card}")
    for part, state in zip((net, optimizer, scaler), states, strict=True):
        part.load_state_dict(state)
model = nn.parallel.DistributedDataParallel(torch.compile(net), device_ids=[card])
tokens, targets = batch(first)
for step in range(first, 6):
    with torch.autocast("cuda", torch.float16):
        if fault == "targets-pass-by":
            loss = nn.functional.cross_entropy(model(tokens).mT, targets)
        else:
            loss = model(tokens, targets)
    tokens, targets = batch(step + 1)
    scaler.scale(loss * (dist.get_world_size() if fault == "sum" else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    if step % 2 and rank == 0:
        torch.save([net.state_dict(), optimizer.state_dict(), scaler.state_dict(), step + 1], "state.pt")
        print("saved", step, torch.cuda.max_memory_allocated(), file=open("log.txt", "a"))  # noqa: SIM115
