"""A named optimizer's `step`, `load_state_dict` and `state_dict`. The baseline is the optimizer that it wraps."""

import timeit
from collections.abc import Callable
from functools import partial

from torch import nn
from torch.optim import AdamW, Optimizer

from conformance.loading import implementation

from ..catalogue import BASELINE, LINEAR, OWN, PYTORCH
from ..lineup import BenchSettings, Call, Lineup
from .models import many_parameters, transformer_parameters

Operation = Callable[[Optimizer], Call]

_MOST_PARAMETERS = 100_000
_TINY_SHRINK = 500
_LONGEST_CALL_SECONDS = 60


def step(settings: BenchSettings) -> Lineup:
    # All step the same tensors, so that none is luckier in where they lie in memory.
    parameters = transformer_parameters(settings)
    return Lineup({name: partial(_stepping, spec, parameters) for name, spec in _specs(settings).items()})


def load(settings: BenchSettings, count: int) -> Lineup:
    return _side_by_side(_loading, settings, count)


def save(settings: BenchSettings, count: int) -> Lineup:
    return _side_by_side(_saving, settings, count)


def load_growth(settings: BenchSettings) -> Lineup:
    return _growth(_loading, settings)


def save_growth(settings: BenchSettings) -> Lineup:
    return _growth(_saving, settings)


def _stepping(spec: str | None, parameters: dict[str, nn.Parameter]) -> Call:
    return _optimizer(spec, parameters).step


def _saving(optimizer: Optimizer) -> Call:
    return optimizer.state_dict


def _loading(optimizer: Optimizer) -> Call:
    checkpoint = optimizer.state_dict()
    # Copying a tensor onto itself is free, so the checkpoint gets tensors of its own.
    states = {}
    for name, state in checkpoint["state"].items():
        states[name] = {key: value.clone() for key, value in state.items()}
    return partial(optimizer.load_state_dict, {**checkpoint, "state": states})


def _side_by_side(operation: Operation, settings: BenchSettings, count: int) -> Lineup:
    count = _scaled(settings, count)
    calls = {}
    state_bytes = {}
    for name, spec in _specs(settings).items():
        calls[name], state_bytes[name] = _prepared(operation, spec, settings, count)
    return _lineup(calls, state_bytes[BASELINE], count)


def _growth(operation: Operation, settings: BenchSettings) -> Lineup:
    """One optimizer of many parameters, against ten of a tenth each: 1 is linear, and 10 is quadratic."""
    prepare = partial(_prepared, operation, settings.impl, settings)
    count = _scaled(settings, _MOST_PARAMETERS)

    def seconds_for(parameters: int) -> float:
        call, _ = prepare(parameters)
        return min(timeit.repeat(call, number=1, repeat=2))

    small = seconds_for(count // 100)
    medium = seconds_for(count // 10)
    if medium * (medium / small) > _LONGEST_CALL_SECONDS:
        count //= 10  # a quadratic implementation would take an hour, and shows itself one size down too
    whole, state_bytes = prepare(count)
    tenths = [prepare(count // 10)[0] for _ in range(10)]  # one optimizer ten times over would stay in the cache
    return _lineup({OWN: whole, LINEAR: lambda: [tenth() for tenth in tenths]}, state_bytes, count)


def _lineup(calls: dict[str, Call], state_bytes: int, count: int) -> Lineup:
    ready = {name: partial(calls.__getitem__, name) for name in calls}
    return Lineup(dict(ready), "call", state_bytes, {"parameters": count})


def _prepared(operation: Operation, spec: str | None, settings: BenchSettings, count: int) -> tuple[Call, int]:
    """The call on an optimizer that has state, and the bytes of that state."""
    optimizer = _optimizer(spec, many_parameters(settings, count))
    optimizer.step()
    call = operation(optimizer)
    state_bytes = 0
    for state in optimizer.state.values():
        for value in state.values():
            state_bytes += value.nbytes
    return call, state_bytes


def _optimizer(spec: str | None, parameters: dict[str, nn.Parameter]) -> Optimizer:
    if spec is None:
        return AdamW(parameters.values(), lr=1e-3)
    return implementation.load(spec).NamedOptimizer(parameters, AdamW, lr=1e-3)


def _specs(settings: BenchSettings) -> dict[str, str | None]:
    return {OWN: settings.impl, PYTORCH: "torch", BASELINE: None}


def _scaled(settings: BenchSettings, count: int) -> int:
    if settings.tiny:
        return count // _TINY_SHRINK
    return count
