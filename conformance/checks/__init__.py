"""Checks of a user's own optimizer, model and loop. They run in workers, so importing this needs no torch."""

from .model import check_model
from .optimizer import check_optimizer
from .training import check_training
from .training.layout import Setup

__all__ = ["Setup", "check_model", "check_optimizer", "check_training"]
