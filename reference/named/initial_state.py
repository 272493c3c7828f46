"""Makes a lazy optimizer create its state without training anything.

Optimizers create state only inside `step`. So one step runs on zero gradients, and all that it did is taken back: each
state entry returns to the first value that the optimizer gave it.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .names import parameters_of


class _FirstValues(dict[str, Any]):
    """A parameter's state that remembers what each entry was created as."""

    def __init__(self) -> None:
        self.first: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self:
            self.first[key] = _copy_of(value)
        super().__setitem__(key, value)


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.deepcopy(value)


@torch.no_grad()
def create_missing_state(optimizer: Optimizer) -> None:
    parameters = parameters_of(optimizer)
    lacking = [parameter for parameter in parameters if parameter.requires_grad and not optimizer.state.get(parameter)]
    recorders = {parameter: _FirstValues() for parameter in lacking}
    optimizer.state.update(recorders)
    try:
        with _zero_gradients(parameters, lacking), _weights_kept(lacking), _without_decay(optimizer):
            optimizer.step()
    finally:
        created = {parameter: optimizer.state.pop(parameter) for parameter in lacking}
    for parameter, state in created.items():
        if state:
            optimizer.state[parameter] = {**state, **recorders[parameter].first}


@contextmanager
def _zero_gradients(parameters: list[Tensor], stepped: list[Tensor]) -> Iterator[None]:
    """Only `stepped` have a gradient, so the step passes the others by."""
    existing = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in existing:
        parameter.grad = None
    for parameter in stepped:
        parameter.grad = torch.zeros_like(parameter)
    try:
        yield
    finally:
        for parameter, gradient in existing.items():
            parameter.grad = gradient


@contextmanager
def _weights_kept(parameters: list[Tensor]) -> Iterator[None]:
    weights = {parameter: parameter.clone() for parameter in parameters}
    try:
        yield
    finally:
        for parameter, weight in weights.items():
            parameter.copy_(weight)


@contextmanager
def _without_decay(optimizer: Optimizer) -> Iterator[None]:
    """SGD's first momentum is the gradient itself, and decay would make that non-zero."""
    saved = [(group, dict(group)) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        if "weight_decay" in group:
            group["weight_decay"] = 0.0
    try:
        yield
    finally:
        for group, options in saved:
            group.update(options)
