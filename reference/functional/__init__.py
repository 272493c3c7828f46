"""Optimizers that take gradients as arguments, and the registry that finds them by their `torch.optim` class."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import optim

from .adam import Adam, Adamax, AdamW
from .adaptive import Adadelta, Adagrad, RMSprop
from .rprop import Rprop
from .sgd import SGD

functional_optim_map: dict[Hashable, Callable[..., Any]] = {
    optim.SGD: SGD,
    optim.Adam: Adam,
    optim.AdamW: AdamW,
    optim.Adamax: Adamax,
    optim.Adagrad: Adagrad,
    optim.Adadelta: Adadelta,
    optim.RMSprop: RMSprop,
    optim.Rprop: Rprop,
}


def register_functional_optim(key: Hashable, optim: Callable[..., Any]) -> None:
    """Register `optim` under `key`, unless the key is taken."""
    functional_optim_map.setdefault(key, optim)


def as_functional_optim(optim_cls: Hashable, *args: Any, **kwargs: Any) -> Any:
    """Build the optimizer registered under `optim_cls` with no parameters, ready for `step_param`."""
    if optim_cls not in functional_optim_map:
        # A subclass may step differently from its base, so it does not inherit the registration.
        raise ValueError(f"no functional optimizer is registered for {optim_cls!r}: call register_functional_optim")
    return functional_optim_map[optim_cls]([], *args, _allow_empty_param_list=True, **kwargs)
