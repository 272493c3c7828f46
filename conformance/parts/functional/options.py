"""What `torch.optim` says about an algorithm's options: their order, their defaults and their valid values."""

import inspect
import math
from functools import cache
from typing import Any

import torch

_NUMERIC = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value", "alpha", "rho")
# On both sides of the bounds that validation is likely to have, and far from them.
_EXTREMES = (0, 1e-30, 1 - 1e-9, 1, 1 + 1e-9, 1e6)


def _signature(algorithm: str) -> list[inspect.Parameter]:
    """Without `params`."""
    return list(inspect.signature(getattr(torch.optim, algorithm)).parameters.values())[1:]


def positional_options(algorithm: str) -> list[inspect.Parameter]:
    return [option for option in _signature(algorithm) if option.kind is option.POSITIONAL_OR_KEYWORD]


@cache
def numeric_defaults(algorithm: str) -> dict[str, Any]:
    """Without `lr`."""
    defaults = {}
    for option in _signature(algorithm):
        if type(option.default) in (int, float, tuple) and option.name != "lr":
            defaults[option.name] = option.default
    return defaults


def refused_by_torch(algorithm: str, options: dict[str, Any]) -> type[Exception] | None:
    """The error that `torch.optim` raises for these values, if any."""
    try:
        getattr(torch.optim, algorithm)([torch.zeros(1)], **options)
    except (ValueError, RuntimeError) as error:
        return type(error)
    except TypeError:
        pass  # it has no such option
    return None


def invalid_options(algorithm: str) -> list[dict[str, Any]]:
    candidates: list[dict[str, Any]] = []
    for option in _NUMERIC:
        for value in (-0.5, -1e-12, math.nan):
            candidates.append({option: value})
    candidates.append({"rho": 1.001})
    for beta in (-0.001, 1.0, 1.5, math.nan):
        candidates += [{"betas": (beta, 0.9)}, {"betas": (0.9, beta)}]
    for etas in ((0.0, 1.2), (-0.5, 1.2), (1.0, 1.2), (0.5, 1.0), (0.5, 0.9), (1.2, 0.5)):
        candidates.append({"etas": etas})
    candidates += [
        {"nesterov": True, "momentum": 0.0},
        {"nesterov": True, "momentum": 0.9, "dampening": 0.1},
        {"nesterov": True, "momentum": 0.9, "dampening": -0.1},
        {"foreach": True, "fused": True},
    ]
    return [options for options in candidates if refused_by_torch(algorithm, options)]


def extreme_values(algorithm: str, option: str) -> list[Any]:
    default = numeric_defaults(algorithm).get(option)
    if not isinstance(default, tuple):
        return list(_EXTREMES)
    pairs = []
    for value in _EXTREMES:
        for kept in default:
            pairs.append(tuple(sorted((float(value), kept))))  # ascending, because the pair may be a range
    return pairs
