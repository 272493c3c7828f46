"""A loop of its own around accelerate, which resumes in the middle of an epoch."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
parser.add_argument("--accumulate", type=int)
parser.add_argument("--out", type=Path)
parser.add_argument("--resume", type=Path)
parser.add_argument("--forget-the-ranks", action="store_true", help="a prepared scheduler steps once for each rank")
args = parser.parse_args()

seedable = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.accumulate, dataloader_config=seedable)
set_seed(0)
loader = DataLoader(TensorDataset(torch.randn(60, 4), torch.randn(60, 1)), args.batch_size, shuffle=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
steps_an_update = 1 if args.forget_the_ranks else accelerator.num_processes
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step // steps_an_update))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
set_seed(0, device_specific=True)

done, updates_an_epoch = 0, len(loader) // args.accumulate
if args.resume:
    accelerator.load_state(args.resume)
    done = int(args.resume.name)
for epoch in range(done // updates_an_epoch, 2):
    loader.set_epoch(epoch)
    for inputs, targets in accelerator.skip_first_batches(loader, done % updates_an_epoch * args.accumulate):
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        done += accelerator.sync_gradients
        if accelerator.sync_gradients and done % 3 == 0:
            accelerator.save_state(args.out / str(done))
accelerator.end_training()
