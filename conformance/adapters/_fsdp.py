"""What the adapters of `fully_shard` and of `replicate_with_fsdp` share."""

from typing import Any

import torch


def allow_unused_parameters(module: Any) -> None:
    """FSDP's counterpart of `find_unused_parameters`. Without it, all ranks must use the same parameters."""
    if not hasattr(module, "set_reduce_scatter_unused_params"):
        raise NotImplementedError(f"FSDP has no set_reduce_scatter_unused_params in torch {torch.__version__}")
    module.set_reduce_scatter_unused_params(True)
