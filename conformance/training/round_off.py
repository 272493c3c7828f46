"""Measures how far round-off may take a correct run, by repeating it with noise of the size of a rounding."""

import math
from collections import Counter
from dataclasses import replace

from conformance.record import summary
from conformance.record.records import Precision
from conformance.record.summary import Summary

from . import stages
from .driver import Driver, TrainingRun

MOST_NOISES = 8  # correct float32 runs lie within about 1 of the baseline, and faulty ones thousands away
FIRST_RUNS, MOST_RUNS = 3, 23  # a few runs can all miss the rounding that flips a ReLU or a value in 16 bits
# With two ranks, the order of a reduction cannot change its result. From three on, DDP's last bits depend on its
# buckets, which it rearranges after its first step, also when it has just resumed.
MOST_EXACT_RANKS = 2
_EPSILONS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class NoisyRuns:
    """For one run and one precision. Noisy runs are made only while some comparison needs more of them."""

    def __init__(
        self, driver: Driver, run: TrainingRun, precision: Precision, unmatched: list[set[str]] | None
    ) -> None:
        self._driver, self._run, self._unmatched = driver, run, unmatched
        self.precision = precision
        self._furthest: dict[tuple[int, str, str], float] = {}  # by update, stage and name
        self._runs: Counter[int] = Counter()  # by update

    @classmethod
    def of(
        cls, driver: Driver, run: TrainingRun, precision: Precision, unmatched: list[set[str]] | None = None
    ) -> "NoisyRuns":
        return driver.round_offs.setdefault((run.plan, precision), cls(driver, run, precision, unmatched))

    def runs(self, number: int) -> int:
        return self._runs[number]

    def noise(self, number: int, stage: str, name: str) -> float:
        """The distance of the furthest noisy run. For the rates, `name` is that of an option."""
        return self._furthest.get((number, stage, name), 0.0)

    def add_run(self, number: int) -> None:
        """The first runs are whole, since later updates will need them too."""
        seed, record = self._runs[1] + 1, self._run.record
        updates = record.updates if self._runs[number] < FIRST_RUNS else number
        plan = self._run.plan.probing(noise_seed=seed, noise_precision=self.precision, keeps_state=False)
        self._runs.update(range(1, updates + 1))
        noisy_run = self._driver.attempt(replace(plan, updates=updates))
        if noisy_run is None:
            return  # the noise may have tripped an assertion of the user's
        noisy = noisy_run.record
        for one in range(1, min(updates, noisy.updates) + 1):
            found = stages.whole_update(noisy, one, self._unmatched)
            self._widen(one, found, stages.whole_update(record, one, self._unmatched))

    def _widen(self, number: int, found: stages.WholeUpdate, expected: stages.WholeUpdate) -> None:
        distances = []
        for stage, tensors in expected.tensors.items():
            for name in tensors.keys() & found.tensors[stage].keys():
                distances.append((stage, name, summary.distance(found.tensors[stage][name], tensors[name])))
        for name in expected.rates.keys() & found.rates.keys():
            for option, value in expected.rates[name].items():
                distances.append((stages.RATES, option, abs(found.rates[name].get(option, value) - value)))
        for stage, name, distance in distances:
            if distance < math.inf:  # a run that the noise made overflow must not excuse everything
                self._furthest[number, stage, name] = max(self.noise(number, stage, name), distance)


def floor(expected: Summary, largest_norm: float = 0.0) -> float:
    """What counts as noise even if no noisy run has reached this tensor.

    A gradient that cancels to zero keeps the round-off of its terms, so for gradients the largest one sets the scale.
    """
    least = _EPSILONS["float32"] * max(expected.norm, largest_norm)
    if expected.dtype in ("float16", "bfloat16") and expected.size:
        least += _EPSILONS[expected.dtype] * abs(expected.sketch).max() / MOST_NOISES  # one element rounds otherwise
    return least


def precision_of(driver: Driver, run: TrainingRun) -> Precision:
    """From the operators of two updates."""
    plan = replace(run.plan.probing(watches_precision=True, keeps_state=False), updates=min(2, run.record.updates))
    watched = driver.attempt(plan)
    precision = Precision()
    for facts in watched.record.facts if watched else []:
        precision |= facts.precision
    return precision
