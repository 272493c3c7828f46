"""The reference implementation of the three parts, and a one-process oracle. It needs torch alone."""

from .data_parallel import Replicated, replicate
from .functional import as_functional_optim, functional_optim_map, register_functional_optim
from .named import NamedOptimizer
from .oracle import mean_gradients

__all__ = [
    "NamedOptimizer",
    "Replicated",
    "as_functional_optim",
    "functional_optim_map",
    "mean_gradients",
    "register_functional_optim",
    "replicate",
]
