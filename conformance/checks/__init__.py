"""Checks of a user's own optimizer, model and loop. They run in workers, so importing this needs no torch."""

from conformance.checks.model import check_model
from conformance.checks.optimizer import check_optimizer
from conformance.checks.training import check_training
from conformance.training.layout import Setup

__all__ = ["Setup", "check_model", "check_optimizer", "check_script", "check_training"]
