"""A second implementation of all four parts, written from the specification alone.

It takes another road wherever the specification leaves one open, so a check that it fails is a suspected false alarm.
The faults in ``tests/faults/independent_*.toml`` are edits of this text: keep them in step when changing it.
"""

from .named import NamedOptimizer
from .registry import as_functional_optim, functional_optim_map, register_functional_optim
from .replication import replicate
from .training import make_trainer

__all__ = [
    "NamedOptimizer",
    "as_functional_optim",
    "functional_optim_map",
    "make_trainer",
    "register_functional_optim",
    "replicate",
]
