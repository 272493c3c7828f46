"""What the suite knows of a trainer: its four methods."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.compare.gathering import whole

Weights = dict[str, Tensor]


class _Copies(dict[str, Tensor]):
    """They travel between processes as plain bytes. Torch would run `torch.save` for each, at the cost of a step."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, ([(name, one.dtype, one.shape, as_bytes(one)) for name, one in self.items()],)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.resolve_conj().contiguous().flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _unpacked(packed: list[tuple[str, torch.dtype, torch.Size, bytes]]) -> Weights:
    return _Copies(
        (name, torch.frombuffer(bytearray(data), dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype))
        for name, dtype, shape, data in packed
    )


def weights_of(trainer: Any) -> Weights:
    """Whole copies on the CPU. Collective."""
    weights = trainer.weights()
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights() returned a {type(weights).__name__}, and must return a dict of tensors by name")
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"weights() has a {type(value).__name__} under {name!r}, and must hold tensors")
    # In the order of the names, since gathering communicates and a rank may list them in its own.
    copies = {name: whole(weights[name].detach()).to_dense().to("cpu", copy=True) for name in sorted(weights, key=str)}
    return _Copies((str(name), copies[name]) for name in weights)
