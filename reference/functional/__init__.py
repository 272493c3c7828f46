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
"""The functional optimizer class for each `torch.optim` class. `register_functional_optim` adds to it.

A class is built as `cls(params, *args, **kwargs)`, with the options of its key. `step(gradients)` updates `params`, and
`step_param(param, grad)` any one parameter. Both raise `RuntimeError` at a sparse gradient that the rule cannot take,
and `step` raises `ValueError` unless there is one gradient or None for each parameter.

Examples:
    >>> import torch, reference
    >>> weight = torch.tensor([1.0])
    >>> reference.functional_optim_map[torch.optim.SGD]([weight], lr=0.5).step([torch.tensor([1.0])])
    >>> weight.item()
    0.5
"""


def register_functional_optim(key: Hashable, optim: Callable[..., Any]) -> None:
    """Add a functional optimizer to `functional_optim_map`. If the key is taken, the first registration stays.

    Args:
        key: What `as_functional_optim` will be asked for, usually a `torch.optim` class.
        optim: A class that is built as `optim(params, *args, _allow_empty_param_list=False, **kwargs)`.

    Raises:
        TypeError: If `key` is not hashable.

    Examples:
        >>> import torch, reference
        >>> class MySGD(torch.optim.SGD): ...
        >>> reference.register_functional_optim(MySGD, reference.functional_optim_map[torch.optim.SGD])
        >>> reference.as_functional_optim(MySGD, lr=0.5).lr
        0.5
    """
    functional_optim_map.setdefault(key, optim)


def as_functional_optim(optim_cls: Hashable, *args: Any, **kwargs: Any) -> Any:
    """Build the functional counterpart of an optimizer class, with no parameters.

    Args:
        optim_cls: A key of `functional_optim_map`, such as `torch.optim.Adam`.
        *args: The optimizer's options after `params`, as in `torch.optim`.
        **kwargs: Its options by name.

    Returns:
        An optimizer whose `step_param(param, grad)` updates any parameter in place, and keeps state for each.

    Raises:
        ValueError: If nothing is registered under `optim_cls`, or an option is out of its range.

    Examples:
        >>> import torch, reference
        >>> weight = torch.tensor([1.0])
        >>> sgd = reference.as_functional_optim(torch.optim.SGD, lr=0.5)
        >>> sgd.step_param(weight, torch.tensor([1.0]))
        >>> weight.item()
        0.5
    """
    if optim_cls not in functional_optim_map:
        # A subclass may step differently from its base, so it does not inherit the registration.
        raise ValueError(f"no functional optimizer is registered for {optim_cls!r}: call register_functional_optim")
    return functional_optim_map[optim_cls]([], *args, _allow_empty_param_list=True, **kwargs)
