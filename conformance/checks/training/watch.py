"""Learns, through torch's global hooks, those traits of a trainer that decide how it can be judged."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from conformance._torch_private import tree_leaves
from conformance.ranks import hardware
from conformance.training.baseline import Weights, identical

_HALVES = (torch.bfloat16, torch.float16)  # the coarsest first
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter_tensor", "reduce_scatter_single")
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Traits:
    dtypes: frozenset[torch.dtype] = frozenset()  # in which modules computed, and ranks reduced
    statistics: frozenset[str] = frozenset()  # the classes of the modules whose output depends on the whole piece
    running: frozenset[str] = frozenset()  # the names in weights() of buffers that a forward updates
    draws: bool = False  # from a global generator

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(*(one | two for one, two in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def precision(self) -> torch.dtype:
        return next((dtype for dtype in _HALVES if dtype in self.dtypes), torch.float32)


class Watch:
    def __init__(self) -> None:
        self._dtypes: set[torch.dtype] = set()
        self._statistics: set[str] = set()
        self._running: set[tuple[nn.Module, str]] = set()
        self._before: dict[nn.Module, Weights] = {}
        self._draws = False

    @contextmanager
    def step(self) -> Iterator[None]:
        generators = _generators()
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._before_forward))
            hooks.enter_context(register_module_forward_hook(self._after_forward))
            for name in filter(vars(dist).__contains__, _REDUCTIONS):
                hooks.enter_context(mock.patch.object(dist, name, self._watched(getattr(dist, name))))
            yield
        self._draws |= _generators() != generators

    def traits(self, weights: Weights) -> Traits:
        """`weights` are copies under the user's own names, so a running buffer is known there by its value or name."""
        buffers = [(name, getattr(module, name).cpu()) for module, name in self._running]
        running = {
            listed
            for listed, value in weights.items()
            if any(identical(value, buffer) or listed.endswith(f".{name}") for name, buffer in buffers)
        }
        return Traits(frozenset(self._dtypes), frozenset(self._statistics), frozenset(running), self._draws)

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling():
            buffers = module.named_buffers(recurse=False)
            self._before[module] = {name: one.detach().clone() for name, one in buffers if _is_plain(one)}

    def _after_forward(self, module: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._note(output)
        if isinstance(module, _NORMS) and (module.training or module.running_mean is None):
            self._statistics.add(type(module).__name__)
        for name, before in self._before.pop(module, {}).items():
            if _is_plain(after := getattr(module, name)) and not identical(after, before):
                self._running.add((module, name))

    def _watched(self, reduce: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._note([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])
            return reduce(*args, **kwargs)

        return watched

    def _note(self, value: Any) -> None:
        self._dtypes.update(leaf.dtype for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def _is_plain(buffer: Any) -> bool:
    return type(buffer) is Tensor and buffer.layout == torch.strided


def _generators() -> list[Any]:
    device = hardware.current_device()
    states = [torch.get_rng_state()] + (
        [torch.get_device_module(device).get_rng_state()] if device.type != "cpu" else []
    )
    _, keys, *position = numpy.random.get_state()
    return [[state.numpy().tobytes() for state in states], random.getstate(), numpy.asarray(keys).tobytes(), position]
