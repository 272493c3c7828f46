"""The reference implementation of the four parts, and a one-process oracle. It needs torch alone."""

from .data_parallel import Replicated, replicate
from .functional import as_functional_optim, functional_optim_map, register_functional_optim
from .named import NamedOptimizer
from .oracle import mean_gradients
from .training import Recipe, Trainer, make_trainer

__all__ = [
    "NamedOptimizer",
    "Recipe",
    "Replicated",
    "Trainer",
    "as_functional_optim",
    "functional_optim_map",
    "make_trainer",
    "mean_gradients",
    "register_functional_optim",
    "replicate",
]
