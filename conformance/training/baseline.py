"""A trusted course of training, and how far round-off may take a correct run from it.

How far is measured: the baseline is run again with noise of the size of a rounding.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.compare import tolerance
from conformance.compare.closeness import widen

Weights = dict[str, Tensor]
Course = dict[int, Weights]  # after each step; 0 is the start


@dataclass(frozen=True)
class Deviation:
    """`noises` is the distance in units of the noise. It is infinite for what must be exact."""

    step: int
    name: str
    noises: float
    found: Tensor
    expected: Tensor

    def __str__(self) -> str:
        found, expected = self.found, self.expected
        if found.shape != expected.shape:
            return f"step {self.step}: {self.name} has shape {list(found.shape)}, not {list(expected.shape)}"
        error = (widen(found) - widen(expected)).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        worst = error.reshape(found.numel(), -1).amax(dim=1).argmax()
        index = tuple(int(at) for at in torch.unravel_index(worst, found.shape))
        values = f"expected {expected[index].item():.9g}, got {found[index].item():.9g}"
        size = f" ({self.noises:,.0f} times the noise)" if self.noises < math.inf else ""
        return f"step {self.step}: {self.name}{f' at {list(index)}' if index else ''}: {values}{size}"


def identical(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def first_difference(found: Course, expected: Course) -> Deviation | None:
    """To the bit, over the steps and names of `found`."""
    for step, name, value in _entries(found):
        if not identical(value, expected[step][name]):
            return Deviation(step, name, math.inf, value, expected[step][name])
    return None


class Baseline:
    """`noisy_run(number)` gives the course once more, with the noise of that seed. It is called only as needed."""

    def __init__(self, course: Course, noisy_run: Callable[[int], Course]) -> None:
        self.course, self._noisy_run, self._runs = course, noisy_run, 0
        self._noise = {(step, name): 0.0 for step, name, _ in _entries(course)}
        self._norms = {(step, name): _norm(_finite(widen(value))) for step, name, value in _entries(course)}
        self._moves = {name for _, name, value in _entries(course) if not identical(value, course[0].get(name, value))}

    def deviation(self, found: Course, expected: Course | None = None) -> Deviation | None:
        """The worst tensor of the first step that is beyond the noise. `expected` is by default the baseline itself."""
        expected = self.course if expected is None else expected
        distances = {(step, name): _distance(value, expected[step][name]) for step, name, value in _entries(found)}
        # Another run can only widen the noise, so a course that is within it needs no more of them.
        while beyond := {
            key: n for key in distances if (n := self._noises(key, distances[key])) > tolerance.MOST_NOISES
        }:
            if self._runs == tolerance.FIRST_NOISY_RUNS + tolerance.MORE_NOISY_RUNS:
                step, name = min(beyond, key=lambda key: (key[0], -beyond[key]))
                return Deviation(step, name, beyond[step, name], found[step][name], expected[step][name])
            self._run()
        return None

    def errors(self, found: Course) -> list[tuple[float, float]]:
        """For each step up to the last of `found`, the worst tensor's distance in noises, and the limit."""
        worst = dict.fromkeys(range(1, max(found) + 1), 0.0)
        for step, name, value in _entries(found):
            worst[step] = max(worst[step], self._noises((step, name), _distance(value, self.course[step][name])))
        return [(noises, tolerance.MOST_NOISES) for noises in worst.values()]

    def tells_half_an_update(self) -> bool:
        """Whether a run that moved half as far would be beyond the noise."""
        while self._runs < tolerance.FIRST_NOISY_RUNS:
            self._run()
        halves = {
            (step, name): _distance(value, self.course[0].get(name, value)) / 2
            for step, name, value in _entries(self.course)
        }
        floats = {name for name, value in self.course[0].items() if value.is_floating_point() or value.is_complex()}
        return any(self._noises(key, half) > tolerance.MOST_NOISES for key, half in halves.items() if key[1] in floats)

    def _run(self) -> None:
        self._runs += 1
        for step, name, value in _entries(self._noisy_run(self._runs)):
            # A run that the noise made overflow tells nothing, and must not excuse everything.
            if (distance := _distance(value, self.course[step][name])) < math.inf:
                self._noise[step, name] = max(self._noise[step, name], distance)

    def _noises(self, key: tuple[int, str], distance: float) -> float:
        rests = key[1] not in self._moves and not self._noise[key]  # as a frozen weight does, exactly
        return tolerance.noises(distance, self._noise[key], 0.0 if rests else self._norms[key])


def _entries(course: Course) -> Iterator[tuple[int, str, Tensor]]:
    return ((step, name, value) for step, weights in course.items() for name, value in weights.items())


def _distance(found: Tensor, expected: Tensor) -> float:
    if identical(found, expected):
        return 0.0
    if found.shape != expected.shape:
        return math.inf
    distance = _norm(widen(found) - widen(expected))
    return distance if distance < math.inf else math.inf  # NaN too


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor).item()


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
