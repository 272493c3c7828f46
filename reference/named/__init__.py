"""An optimizer whose checkpoints are keyed by parameter name."""

from .optimizer import NamedOptimizer

__all__ = ["NamedOptimizer"]
