"""Checks of a user's own optimizer and model. Their code runs only in workers, so importing this needs no torch."""

from .model import check_model
from .optimizer import check_optimizer

__all__ = ["check_model", "check_optimizer"]
