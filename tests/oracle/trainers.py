"""Small trainers of the reference, whose results can be worked out on paper."""

import torch
from torch import nn

import reference

ONES = [torch.ones(2, 4)]


def line(**options):
    """y = w x from w = 0, with the loss (y - 1)^2."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    recipe = reference.Recipe(lambda model, x: (model(x) - 1).square().mean(), **{"options": {"lr": 0.25}, **options})
    return reference.make_trainer(model, recipe)


def weight(trainer):
    return trainer.weights()["weight"].item()


def squared_output(model, batch):
    return model(batch).square().mean()


def trainer(model=None, loss=squared_output, **recipe):
    return reference.make_trainer(nn.Linear(4, 1) if model is None else model, reference.Recipe(loss, **recipe))


def flat_weights(trainer):
    return torch.cat([tensor.flatten() for tensor in trainer.weights().values()]).tolist()
