"""A functional optimizer's `step`. The baseline is its `torch.optim` class."""

from functools import partial

import torch

from conformance.loading import implementation

from ..catalogue import BASELINE, OWN, PYTORCH
from ..lineup import BenchSettings, Call, Lineup
from .models import transformer_parameters


def step(settings: BenchSettings, algorithm: str) -> Lineup:
    plain = getattr(torch.optim, algorithm)
    options = {"lr": 1e-3, "momentum": 0.9} if algorithm == "SGD" else {"lr": 1e-3}
    # All step the same tensors, so that none is luckier in where they lie in memory.
    parameters = list(transformer_parameters(settings).values())
    gradients = [parameter.grad for parameter in parameters]

    def functional(spec: str) -> Call:
        optimizer = implementation.load(spec).functional_optim_map[plain](parameters, **options)
        return partial(optimizer.step, gradients)

    return Lineup(
        {
            OWN: partial(functional, settings.impl),
            PYTORCH: partial(functional, "torch"),
            BASELINE: lambda: plain(parameters, **options).step,
        }
    )
