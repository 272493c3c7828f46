"""The entries in which a rank's model differs from rank 0's, such as running statistics and extra state."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Digests = dict[str, str | None]


def digests(entries: Mapping[str, Any]) -> Digests:
    return {name: _digest(value) for name, value in entries.items()}


def differing(entries: Mapping[str, Any], own: Digests, of_rank_0: Digests) -> dict[str, Any]:
    """So that a large constant buffer is saved once. What has no digest counts as different."""
    found = {}
    for name, value in entries.items():
        if own[name] is None or own[name] != of_rank_0.get(name):
            found[name] = value
    return found


def _digest(value: Any) -> str | None:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
        return None
    flat = torch.empty(value.numel(), dtype=value.dtype)
    flat.view(value.shape).copy_(value.detach())
    content = flat.view(torch.uint8).numpy()
    return f"{value.dtype} {value.shape} {hashlib.sha256(content.data).hexdigest()}"
