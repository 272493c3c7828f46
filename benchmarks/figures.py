"""From measurements to ratios, and the limits that they are held to."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from conformance.errors import UsageError

from .catalogue import OWN, Workload
from .lineup import Measurement


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Figure:
    id: str
    against: str
    ratio: Ratio
    target: float | None
    limit: float | None

    def exceeds(self, bound: float | None) -> bool:
        return bound is not None and self.ratio.value > bound


def paired_ratio(own: Sequence[float], other: Sequence[float]) -> Ratio:
    """The median of the rounds' ratios, with its 95% interval. With fewer than 6 rounds, that is just their range."""
    ratios = sorted(mine / theirs for mine, theirs in zip(own, other, strict=True))
    # The number of ratios below the true median is binomial whatever the noise, so the interval is a pair of ranks.
    tails = itertools.accumulate(math.comb(len(ratios), below) / 2 ** len(ratios) for below in range(len(ratios)))
    dropped = max(sum(tail <= 0.025 for tail in tails) - 1, 0)
    return Ratio(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped])


def time_ratios(measured: Measurement) -> dict[str, Ratio]:
    """The implementation over each other contender."""
    return {name: paired_ratio(measured.seconds[OWN], times) for name, times in measured.seconds.items() if name != OWN}


def figures_of(workload: Workload, measured: Measurement, limits: dict[str, float]) -> list[Figure]:
    ratios = [(workload.against, time_ratios(measured)[workload.against])]
    if workload.memory_target is not None:
        share = measured.peak_bytes[OWN] / (measured.state_bytes or measured.peak_bytes[workload.against])
        ratios.append(("the state" if measured.state_bytes else workload.against, Ratio(share, share, share)))
    return [
        Figure(name, against, ratio, target, limits.get(name))
        for (name, target), (against, ratio) in zip(workload.targets.items(), ratios, strict=True)
    ]


def limits_for(workloads: Sequence[Workload], rules: Sequence[tuple[str, float]], targets: bool) -> dict[str, float]:
    """By figure id. A later rule overrides an earlier one, and any rule a target."""
    figures = {name: target for workload in workloads for name, target in workload.targets.items()}
    limits = {name: target for name, target in figures.items() if targets and target is not None}
    for glob, limit in rules:
        matched = [name for name in figures if fnmatchcase(name, glob)]
        if not matched:  # a misspelt gate would never fail
            raise UsageError(f"--max-ratio {glob!r} matches none of this run's figures: {', '.join(figures)}")
        limits |= dict.fromkeys(matched, limit)
    return limits
