"""The models and parameters that workloads share."""

import torch
from torch import nn

from ..lineup import BenchSettings


def vocabulary(settings: BenchSettings) -> int:
    return 16 if settings.tiny else 2048


def transformer(settings: BenchSettings) -> nn.Module:
    """4.2 million weights in 51 tensors. A larger one would hide a wrapper's overhead."""
    width, depth = (8, 1) if settings.tiny else (256, 4)
    return nn.Sequential(
        nn.Embedding(vocabulary(settings), width),
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)),
        nn.Linear(width, vocabulary(settings)),
    ).to(settings.device)


def transformer_parameters(settings: BenchSettings) -> dict[str, nn.Parameter]:
    return _with_gradients(dict(transformer(settings).named_parameters()))


def many_parameters(settings: BenchSettings, count: int) -> dict[str, nn.Parameter]:
    """Small ones, so that the time goes into bookkeeping rather than copying."""
    return _with_gradients(
        {f"layers.{index}.weight": nn.Parameter(torch.ones(16, device=settings.device)) for index in range(count)}
    )


def _with_gradients(parameters: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    for parameter in parameters.values():
        parameter.grad = torch.randn_like(parameter)
    return parameters
