"""An implementation written from docs/specification.md alone, to expose checks that demand more than it says.

Where the specification leaves a choice, this package takes the less obvious one on purpose.
"""

from .functional import as_functional_optim, functional_optim_map, register_functional_optim
from .named import NamedOptimizer
from .replication import replicate

__all__ = ["NamedOptimizer", "as_functional_optim", "functional_optim_map", "register_functional_optim", "replicate"]
