"""A step of `make_trainer`. The baseline is the same recipe as a DDP loop written by hand."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import reference
from conformance.loading import implementation

from ..catalogue import BASELINE, OWN
from ..lineup import BenchSettings, Call, Lineup
from .models import transformer, vocabulary

_MICRO_BATCHES, _LIMIT, _RATE = 2, 1.0, 1e-4


def _loss(model: Any, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def _schedule(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def step(settings: BenchSettings) -> Lineup:
    batches = list(torch.randint(vocabulary(settings), (_MICRO_BATCHES, 2, 32), device=settings.device))

    def model() -> nn.Module:
        torch.manual_seed(0)
        return transformer(settings)

    def own() -> Call:
        options: dict[str, Any] = {"scheduler": _schedule, "max_grad_norm": _LIMIT, "micro_batches": _MICRO_BATCHES}
        recipe = reference.Recipe(_loss, None, torch.optim.AdamW, {"lr": _RATE}, device=batches[0].device, **options)
        trainer = implementation.load(settings.impl).make_trainer(model(), recipe)
        return lambda: trainer.step(batches)

    def by_hand() -> Call:
        ddp = DistributedDataParallel(model())
        optimizer = torch.optim.AdamW(ddp.parameters(), lr=_RATE)
        scheduler = _schedule(optimizer)

        def train() -> None:
            optimizer.zero_grad()
            for number, tokens in enumerate(batches, 1):
                with nullcontext() if number == len(batches) else ddp.no_sync():
                    (_loss(ddp, tokens) / len(batches)).backward()
            nn.utils.clip_grad_norm_(ddp.parameters(), _LIMIT)
            optimizer.step()
            scheduler.step()

        return train

    return Lineup({OWN: own, BASELINE: by_hand})
