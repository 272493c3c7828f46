"""A small regression under Lightning's Trainer."""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
parser.add_argument("--accumulate", type=int)
parser.add_argument("--out")
parser.add_argument("--resume")
parser.add_argument("--save-every", type=int, help="updates; without it, each epoch")
args = parser.parse_args()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


lightning.seed_everything(0)
data = TensorDataset(torch.randn(60, 4), torch.randn(60, 1))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=3,
    accumulate_grad_batches=args.accumulate,
    gradient_clip_val=0.5,
    callbacks=[ModelCheckpoint(args.out, every_n_train_steps=args.save_every)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), DataLoader(data, args.batch_size, shuffle=True), ckpt_path=args.resume)
