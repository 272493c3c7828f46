"""Runs functions on supervised worker processes. Only `worker` and `hardware` import torch."""

from .local import LocalLauncher
from .world import World, run_on_ranks

__all__ = ["LocalLauncher", "World", "run_on_ranks"]
