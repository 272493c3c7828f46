"""The weights of a trusted run, and how far round-off may take a correct run from them.

How far is measured: the run is repeated with noise of the size of a rounding. A tensor's noise at a step is the largest
distance that any such run has had there.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.compare.closeness import widen
from conformance.compare.difference import Difference, first_difference, largest_difference
from conformance.training.round_off import FIRST_RUNS, MOST_NOISES, MOST_RUNS

from .record import WeightHistory

_Key = tuple[int, str]  # a step, and the name of a tensor


@dataclass(frozen=True)
class StepDifference:
    step: int
    difference: Difference

    def __str__(self) -> str:
        return f"step {self.step}: {self.difference}"


def identical(one: Tensor, other: Tensor) -> bool:
    return first_difference("", one, other) is None


class Baseline:
    """`noisy_run(seed)` trains once more, with the noise of that seed. It is called only as often as needed."""

    def __init__(self, weights: WeightHistory, noisy_run: Callable[[int], WeightHistory]) -> None:
        self.weights = weights
        self._noisy_run = noisy_run
        self._noisy_runs = 0
        self._noise: dict[_Key, float] = {}
        self._norms: dict[_Key, float] = {}
        self._moving: set[str] = set()
        for step, name, value in _entries(weights):
            self._noise[step, name] = 0.0
            self._norms[step, name] = _norm(widen(value).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0))
            if not identical(value, weights[0][name]):
                self._moving.add(name)

    def first_beyond_round_off(self, found: WeightHistory) -> StepDifference | None:
        """The worst tensor of the first step that is too far from the baseline."""
        distances = self._distances(found)
        too_far = self._too_far(distances)
        # Another noisy run can only widen the tolerance, so weights that are within it need no more of them.
        while too_far and self._noisy_runs < MOST_RUNS:
            self._add_noisy_run()
            too_far = self._too_far(distances)
        if not too_far:
            return None
        step, name = min(too_far, key=lambda key: (key[0], -too_far[key]))
        remark = ""
        if too_far[step, name] < math.inf:
            remark = f"{too_far[step, name]:,.0f} times the noise"
        return StepDifference(step, largest_difference(name, found[step][name], self.weights[step][name], remark))

    def errors(self, found: WeightHistory) -> list[tuple[float, float]]:
        """For each step up to the last of `found`: the worst distance in units of the noise, and its limit."""
        worst = dict.fromkeys(range(1, max(found) + 1), 0.0)
        for (step, name), distance in self._distances(found).items():
            worst[step] = max(worst[step], self._in_noise_units((step, name), distance))
        return [(error, MOST_NOISES) for error in worst.values()]

    def detects_half_an_update(self) -> bool:
        """Whether a run that moved half as far would fail."""
        while self._noisy_runs < FIRST_RUNS:
            self._add_noisy_run()
        halves = {}
        for step, name, value in _entries(self.weights):
            halves[step, name] = _distance(value, self.weights[0][name]) / 2
        return bool(self._too_far(halves))

    def _distances(self, found: WeightHistory) -> dict[_Key, float]:
        return {(step, name): _distance(value, self.weights[step][name]) for step, name, value in _entries(found)}

    def _too_far(self, distances: dict[_Key, float]) -> dict[_Key, float]:
        """Those that are beyond the tolerance so far, in units of the noise."""
        too_far = {}
        for key, distance in distances.items():
            units = self._in_noise_units(key, distance)
            if units > MOST_NOISES:
                too_far[key] = units
        return too_far

    def _add_noisy_run(self) -> None:
        self._noisy_runs += 1
        for key, distance in self._distances(self._noisy_run(self._noisy_runs)).items():
            if distance < math.inf:  # a run that the noise made overflow must not excuse everything
                self._noise[key] = max(self._noise[key], distance)

    def _in_noise_units(self, key: _Key, distance: float) -> float:
        _, name = key
        unit = self._noise[key]
        # The noise may never reach a tensor, so one ulp is added. A frozen one must be exact.
        if unit or name in self._moving:
            unit += torch.finfo(torch.float32).eps * self._norms[key]
        if unit:
            return distance / unit
        return math.inf if distance else 0.0


def _entries(history: WeightHistory) -> Iterator[tuple[int, str, Tensor]]:
    for step, weights in history.items():
        for name, value in weights.items():
            yield step, name, value


def _distance(found: Tensor, expected: Tensor) -> float:
    """Infinite for another shape, and for a NaN on one side."""
    if found.shape != expected.shape:
        return math.inf
    distance = _norm(widen(found) - widen(expected))
    if math.isfinite(distance):
        return distance
    return 0.0 if identical(found, expected) else math.inf


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor).item()
