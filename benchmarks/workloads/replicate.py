"""A whole training step under `replicate`. The baseline is plain DDP."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from conformance.loading import implementation

from ..catalogue import BASELINE, OWN, PYTORCH
from ..lineup import BenchSettings, Call, Lineup
from .models import transformer, vocabulary


def step(settings: BenchSettings) -> Lineup:
    tokens = torch.randint(vocabulary(settings), (2, 32), device=settings.device)

    def training(parallelise: Callable[[nn.Module], nn.Module]) -> Call:
        torch.manual_seed(0)
        model = parallelise(transformer(settings))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def train() -> None:
            optimizer.zero_grad()
            cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()

        return train

    training(lambda model: model)()  # or the first contender is charged for cuBLAS's workspace
    return Lineup(
        {
            OWN: partial(training, implementation.load(settings.impl).replicate),
            PYTORCH: partial(training, implementation.load("torch").replicate),
            BASELINE: partial(training, DistributedDataParallel),
        }
    )
