"""The probe at the generators of NumPy and Python that the user's code makes for itself, whose draws are not fixed."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from .hooks import Hooks

_SHIFT_BYTES = 3988


class OwnGeneratorProbe:
    """With `shifts`, each is moved on before it is used, which shows whether its numbers matter."""

    def __init__(self, shifts: bool) -> None:
        self._shifts = shifts
        self._positions: list[tuple[Any, str]] = []

    def begin_update(self, existing: Iterable[Any], update_hooks: Hooks) -> None:
        self._positions = []
        for generator in existing:
            self._watch(generator)
        update_hooks.wrap(numpy.random, "default_rng", self._make_numpy_generator)
        update_hooks.wrap(random.Random, "seed", self._seed_python_generator)

    def drawn_from(self) -> set[str]:
        """The classes of those that have moved since the update began."""
        classes = set()
        for generator, position in self._positions:
            if _position(generator) != position:
                package = type(generator).__module__.partition(".")[0]
                classes.add(f"{package}.{type(generator).__name__}")
        return classes

    def _make_numpy_generator(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        generator = original(*args, **kwargs)
        self._watch(generator)
        return generator

    def _seed_python_generator(
        self, original: Callable[..., Any], generator: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(generator, *args, **kwargs)
        if type(generator) is random.Random:
            self._watch(generator)

    def _watch(self, generator: Any) -> None:
        if self._shifts and isinstance(generator, random.Random):
            generator.randbytes(_SHIFT_BYTES)
        elif self._shifts:
            generator.bytes(_SHIFT_BYTES)
        self._positions.append((generator, _position(generator)))


def _position(generator: Any) -> str:
    if isinstance(generator, numpy.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, numpy.random.RandomState):
        return repr(generator.get_state())
    return repr(generator.getstate())
