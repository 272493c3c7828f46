"""What the suite demands of any trainer's `weights()`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def listed_weights(trainer: Any) -> dict[str, Tensor]:
    """The live tensors, by name."""
    weights = trainer.weights()
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights() returned a {type(weights).__name__}, and must return a dict of tensors by name")
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"weights() has a {type(value).__name__} under {name!r}, and must hold tensors")
    return {str(name): value for name, value in weights.items()}
