"""From measurements to ratios, and the limits that they are held to."""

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
    dropped = 0  # from each end
    tail = 0.0
    for below in range(len(ratios)):
        tail += math.comb(len(ratios), below) / 2 ** len(ratios)
        if tail > 0.025:
            break
        dropped = below
    return Ratio(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped])


def time_ratios(measured: Measurement) -> dict[str, Ratio]:
    """The implementation over each other contender."""
    return {name: paired_ratio(measured.seconds[OWN], times) for name, times in measured.seconds.items() if name != OWN}


def figures_of(workload: Workload, measured: Measurement, limits: dict[str, float]) -> list[Figure]:
    ratios = [(workload.against, time_ratios(measured)[workload.against])]
    if workload.memory_target is not None:
        if measured.state_bytes:
            against, other_bytes = "the state", measured.state_bytes
        else:
            against, other_bytes = workload.against, measured.peak_bytes[workload.against]
        share = measured.peak_bytes[OWN] / other_bytes
        ratios.append((against, Ratio(share, share, share)))
    figures = []
    for (name, target), (against, ratio) in zip(workload.targets.items(), ratios, strict=True):
        figures.append(Figure(name, against, ratio, target, limits.get(name)))
    return figures


def limits_for(workloads: Sequence[Workload], rules: Sequence[tuple[str, float]], targets: bool) -> dict[str, float]:
    """By figure id. A later rule overrides an earlier one, and any rule a target."""
    figures = []
    limits = {}
    for workload in workloads:
        for name, target in workload.targets.items():
            figures.append(name)
            if targets and target is not None:
                limits[name] = target
    for glob, limit in rules:
        matched = [name for name in figures if fnmatchcase(name, glob)]
        if not matched:  # a misspelt gate would never fail
            raise UsageError(f"--max-ratio {glob!r} matches none of this run's figures: {', '.join(figures)}")
        limits |= dict.fromkeys(matched, limit)
    return limits
