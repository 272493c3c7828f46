"""The map from an optimizer class to its functional counterpart."""

import torch

from . import rules

functional_optim_map = {
    getattr(torch.optim, name): getattr(rules, name)
    for name in ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop")
}


def register_functional_optim(key, optim):
    functional_optim_map.setdefault(key, optim)


def as_functional_optim(optim_cls, *args, **kwargs):
    if optim_cls not in functional_optim_map:
        raise ValueError(f"nothing is registered under {optim_cls!r}")
    return functional_optim_map[optim_cls]([], *args, _allow_empty_param_list=True, **kwargs)
