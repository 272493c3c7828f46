"""An iterable dataset in loader workers, FSDP2, two optimizers with a closure, and an asynchronous checkpoint."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

rows, folder, fault = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.randn(96, 5)


class Stream(IterableDataset):
    def __iter__(self):
        worker = 0 if fault == "workers-repeat" else get_worker_info().id
        return iter(data[rank::world][worker::2])


model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
optimizers = [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1, 0.9)]
writing = dist.new_group(backend="gloo")


def state(done):
    return dict(zip(("model", "optimizers", "done"), (*get_state_dict(model, optimizers), done), strict=True))


done, saving = 0, None
finished = sorted(folder.glob("*/.metadata"))
if finished:
    dcp.load(saved := state(0), checkpoint_id=finished[-1].parent)
    set_state_dict(model, optimizers, model_state_dict=saved["model"], optim_state_dict=saved["optimizers"])
    done = saved["done"]
for batch in itertools.islice(DataLoader(Stream(), rows, num_workers=2), done, 6):
    model.zero_grad()
    optimizers[0].step(lambda batch=batch: nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:]).backward())
    optimizers[1].step()
    done += 1
    if done % 2 == 0:
        if saving is not None:
            saving.result()
        saving = dcp.async_save(state(done), checkpoint_id=folder / str(done), process_group=writing)
    with torch.no_grad():
        print("validation", model(data[:, :4]).mean().item())
    model.reshard()
if saving is not None:
    saving.result()
