"""Runs functions on supervised worker processes. Only `worker`, `hardware` and `determinism` import torch."""

from .local import LocalLauncher, shared_launcher
from .world import World, run_on_ranks
from .worlds import Worlds

__all__ = ["LocalLauncher", "World", "Worlds", "run_on_ranks", "shared_launcher"]
