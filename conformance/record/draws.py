"""In a controlled run, gives the noise that a step draws one value for all rows, micro-batches and ranks.

A draw varies along its last dimension alone, and not at all if it has only one. No layout changes that dimension.
"""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import _torch_private

from .hooks import Hooks, users_line
from .records import Draw

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, so even a short row has small and large values
_MOST_DRAWS = 10_000  # in one update. Beyond that, the code probably draws until it gets another value
_MAKING_WEIGHTS = ("__init__", "reset_parameters", "initialize_parameters", "_init_weights")
# These cannot be made equal for all rows. They get a fixed seed, so they agree wherever their shapes do.
_OTHER_KERNELS = ("randperm.generator_out", "_standard_gamma", "_sample_dirichlet", "poisson", "binomial")
_OTHER_KERNELS_IN_PLACE = ("cauchy_", "log_normal_", "geometric_")
_NUMPY = ("rand", "randn", "random", "random_sample", "normal", "uniform", "standard_normal", "randint", "beta")
_NUMPY_OTHERS = ("permutation", "choice", "binomial", "poisson")
_PYTHON = ("random", "uniform", "gauss", "randint", "randrange", "choice", "betavariate")


class _FixedRandom(random.Random):
    """A class of its own, so that it is not taken for one of the user's generators."""


class FixedDraws:
    """`is_noise()` says whether a draw at this moment is noise. `draws` collects the kinds that were met.

    A single uniform number is above one half, or about 0.01 if `is_low`.
    """

    def __init__(self, is_noise: Callable[[], bool], draws: set[Draw], device: torch.device, is_low: bool) -> None:
        self._is_noise, self._draws, self._device = is_noise, draws, device
        self._first_uniform = 0.01 if is_low else _GOLDEN_RATIO
        self._numpy_seed = 9 if is_low else 0
        self._python_seed = 31 if is_low else 0
        self._count = 0

    def install(self, hooks: Hooks) -> None:
        formulas: dict[str, Callable[..., Any]] = {
            "uniform_": lambda u, low=0.0, high=1.0: low + u * (high - low),
            "normal_": lambda u, mean=0.0, std=1.0: mean + std * torch.special.ndtri(u),
            "exponential_": lambda u, rate=1.0: -torch.log1p(-u) / rate,
            "bernoulli_.float": lambda u, probability=0.5: u < probability,
            "bernoulli_.Tensor": lambda u, probability: u < probability,
            "random_.from": lambda u, low, high: (low + u * ((high or 2**24) - low)).floor(),
            "random_.to": lambda u, high: (u * high).floor(),
        }
        kernels = {name: partial(self._fill, name, formula) for name, formula in formulas.items()}
        for name in ("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor"):
            kernels[name] = partial(self._normal_around, name)
        for name in (*_OTHER_KERNELS, *_OTHER_KERNELS_IN_PLACE):
            kernels[name] = partial(self._with_fixed_seed, name)
        for device_type in {"cpu", self._device.type}:
            key = _torch_private.dispatch_key(device_type)
            hooks.wrap_kernels(
                key, {name: one for name, one in kernels.items() if _torch_private.has_kernel(name, key)}
            )
        for name in (*_NUMPY, *_NUMPY_OTHERS):
            hooks.wrap(numpy.random, name, partial(self._from_numpy, name))
        for name in _PYTHON:
            hooks.wrap(random, name, partial(self._from_python, name))

    def begin_update(self) -> None:
        self._count = 0

    def _applies(self) -> bool:
        if not self._is_noise() or _is_making_weights():
            return False
        self._count += 1
        if self._count == _MOST_DRAWS:
            self._note(f"more than {_MOST_DRAWS:,} draws in one update", (random.SystemRandom().getrandbits(32),))
        return self._count < _MOST_DRAWS

    def _note(self, kind: str, shape: tuple[int, ...]) -> None:
        self._draws.add(Draw(kind.partition(".")[0].strip("_"), tuple(shape), users_line()))

    def _fill(
        self,
        name: str,
        formula: Callable[..., Any],
        kernel: Callable[..., Any],
        tensor: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not self._applies() or tensor.numel() == 0:
            return kernel(tensor, *args, **kwargs)
        self._note(name, _varying(tensor.shape))
        return tensor.copy_(formula(self._uniform_row(tensor), *args))

    def _normal_around(self, name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        if not self._applies():
            return kernel(*args, **kwargs)
        mean, std = (*args, 1.0)[:2]
        result = torch.empty_like(torch.add(mean, std))
        self._note(name, _varying(result.shape))
        return result.copy_(mean + std * torch.special.ndtri(self._uniform_row(result)))

    def _with_fixed_seed(self, name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        if not self._applies():
            return kernel(*args, **kwargs)
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
        with _seeded([torch.default_generator, *given], self._device):
            result = kernel(*args, **kwargs)
        self._note(name, result.shape)
        return result

    def _from_numpy(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._applies():
            return original(*args, **kwargs)
        values = getattr(numpy.random.RandomState(self._numpy_seed), name)(*args, **kwargs)
        shape = numpy.shape(values)
        if name in _NUMPY and not any(isinstance(value, numpy.ndarray) for value in (*args, *kwargs.values())):
            if numpy.size(values) > 1:
                values[...] = values[(0,) * max(len(shape) - 1, 1)].copy()
            shape = _varying(shape)
        self._note(f"NumPy's {name}", shape)
        return values

    def _from_python(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._applies():
            return original(*args, **kwargs)
        self._note(f"Python's {name}", ())
        return getattr(_FixedRandom(self._python_seed), name)(*args, **kwargs)

    def _uniform_row(self, like: Tensor) -> Tensor:
        shape = _varying(like.shape)
        multiples = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu") * _GOLDEN_RATIO
        return (self._first_uniform + multiples).frac().view(shape).to(like.device)


def _varying(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[-1:]) if len(shape) > 1 else ()


@contextlib.contextmanager
def _seeded(generators: list[torch.Generator], device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device.index], device_type=device.type):
        for generator in generators:
            generator.manual_seed(0)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(0)
        yield


def _is_making_weights() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.nn.init":
            return True
        if frame.f_code.co_name in _MAKING_WEIGHTS and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False
