"""What the suite knows of a trainer: its four methods."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..compare.gathering import whole
from .baseline import Weights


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
    return {str(name): copies[name] for name in weights}
