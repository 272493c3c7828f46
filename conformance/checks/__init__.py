"""Checks of a user's own optimizer, model, loop and script. They run in workers, so importing this needs no torch."""

from conformance.training.layout import Setup

from .model import check_model
from .optimizer import check_optimizer
from .script import check_script
from .training import check_training

__all__ = ["Setup", "check_model", "check_optimizer", "check_script", "check_training"]
