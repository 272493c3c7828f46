"""The whole data-parallel training step, and its checkpoint."""

from .recipe import Recipe
from .trainer import Trainer, make_trainer

__all__ = ["Recipe", "Trainer", "make_trainer"]
