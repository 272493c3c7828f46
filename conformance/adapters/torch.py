"""PyTorch's own implementation of the three parts."""

from torch.distributed.optim.utils import as_functional_optim, functional_optim_map, register_functional_optim

from .._torch_private import NamedOptimizer, replicate

__all__ = ["NamedOptimizer", "as_functional_optim", "functional_optim_map", "register_functional_optim", "replicate"]
