"""Results as text and as JSON."""

import statistics
from dataclasses import asdict
from typing import Any

from .catalogue import OWN, Workload
from .figures import Figure, Ratio, time_ratios
from .lineup import Measurement

HEADING = f"{'':<22}{'contender':<16}{'median':>13}{'peak memory':>14}   implementation / contender [95% interval]"


def describe(workload: Workload, measured: Measurement) -> str:
    ratios = time_ratios(measured)
    lines = []
    for name in (OWN, *ratios):
        label = workload.id if name == OWN else ""
        median = f"{statistics.median(measured.seconds[name]) * 1e3:,.2f} ms"
        peak = "-"
        if name in measured.peak_bytes:
            peak = f"{measured.peak_bytes[name] / 2**20:,.2f} MiB"
        line = f"{label:<22}{name:<16}{median:>13}{peak:>14}"
        if name in ratios:
            line += f"   {_ratio(ratios[name])}"
        lines.append(line)
    if measured.facts:
        lines.append(" " * 22 + ", ".join(f"{key}: {value}" for key, value in measured.facts.items()))
    return "\n".join(lines)


def summarise(figures: list[Figure]) -> str:
    lines = [f"{'figure':<27}{'against':<15}{'ratio':<28}target"]
    for figure in figures:
        line = f"{figure.id:<27}{figure.against:<15}{_ratio(figure.ratio):<28}"
        if figure.exceeds(figure.target):
            line += f"{figure.target:<6g}missed"
        elif figure.target is not None:
            line += f"{figure.target:<6g}met"
        if figure.exceeds(figure.limit):
            line += f"  OVER THE LIMIT of {figure.limit:g}"
        lines.append(line.rstrip())
    return "\n".join(lines)


def as_data(measured: Measurement) -> dict[str, Any]:
    return asdict(measured) | {"time_ratios": {name: asdict(ratio) for name, ratio in time_ratios(measured).items()}}


def _ratio(ratio: Ratio) -> str:
    if ratio.low == ratio.high:
        return f"{ratio.value:.3f}"
    return f"{ratio.value:.3f} [{ratio.low:.3f}, {ratio.high:.3f}]"
