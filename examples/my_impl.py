"""A complete adapter. The first half stands for your library, and the second gives it the public names."""

from dataclasses import dataclass
from typing import Any

import torch

import reference

# Your library, with an interface of its own.


@dataclass
class TrainerConfig:
    algorithm: Any
    settings: dict[str, Any]
    positional: tuple[Any, ...] = ()
    groups: Any = None


def build_optimizer(weights: dict[str, torch.Tensor], config: TrainerConfig, sharded_model: Any = None) -> Any:
    return reference.NamedOptimizer(
        weights, config.algorithm, config.groups, sharded_model, *config.positional, **config.settings
    )


# The adapter. It translates the call and mends nothing. Having only this name, it claims only `named_optimizer`.


def NamedOptimizer(
    named_parameters: Any, optimizer_class: Any, param_groups: Any = None, module: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return build_optimizer(dict(named_parameters), TrainerConfig(optimizer_class, kwargs, args, param_groups), module)
