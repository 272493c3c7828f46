"""Checks a BatchNorm network under two wrappers. PyTorch's `replicate` lets the running statistics drift apart."""

import torch
from torch import nn
from torch.distributed._composable import replicate as torch_replicate

import reference
from torchcert import check_model


def build_model():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10))


def build_batch(rank, step):
    return torch.randn(4, 3, 8, 8), torch.randint(10, (4,))


def loss(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


if __name__ == "__main__":
    for name, wrap in {"reference.replicate": reference.replicate, "PyTorch's replicate": torch_replicate}.items():
        try:
            check_model(build_model, build_batch, loss, wrap)
        except AssertionError as difference:
            print(f"{name} differs from plain DDP: {difference}")
        else:
            print(f"{name} trains as plain DDP does")
