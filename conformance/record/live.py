"""Finds the modules, schedulers, loss scalers and generators that the user's code holds, wherever it holds them."""

import gc
import random
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn

_GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)
_survivors: list[weakref.ref[Any]] = []  # modules from before this run, which the garbage collector no longer lists


@dataclass
class LiveObjects:
    modules: list[nn.Module] = field(default_factory=list)
    scalers: list[Any] = field(default_factory=list)
    steppers: list[Any] = field(default_factory=list)  # all else that has a method `step`
    generators: list[Any] = field(default_factory=list)

    def roots(self) -> list[nn.Module]:
        """The modules that are no part of another."""
        children: set[int] = set()
        for module in self.modules:
            children.update(map(id, module.children()))
        return [module for module in self.modules if id(module) not in children]


def find() -> LiveObjects:
    found = LiveObjects()
    objects = gc.get_objects() + [reference() for reference in _survivors]
    lists = {kind: _list_for(kind, found) for kind in set(map(type, objects))}
    wanted = {kind for kind, members in lists.items() if members is not None}
    for item in objects:
        if type(item) in wanted:
            lists[type(item)].append(item)
    found.modules = [module for module in found.modules if "_modules" in vars(module)]  # the others are half built
    return found


def _list_for(kind: type, found: LiveObjects) -> Any:
    bases = kind.__mro__
    if nn.Module in bases:
        return found.modules
    if torch.amp.GradScaler in bases:
        return found.scalers
    if kind in _GENERATORS:
        return found.generators
    if torch.optim.Optimizer not in bases and any(callable(vars(base).get("step")) for base in bases):
        return found.steppers
    return None


def forget_garbage() -> None:
    """Between runs. It also sets aside what lives on, so that a large library is searched only once."""
    gc.collect()
    _survivors[:] = map(weakref.ref, find().modules)
    gc.freeze()
