"""Hands work to fresh workers, so that a crash or a hang costs one workload and none inherits another's heap."""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache, partial

import cpuinfo

from conformance.errors import CannotRun, RankFailed, UsageError
from conformance.loading.implementation import claimed_parts, load
from conformance.ranks import World, run_on_ranks, shared_launcher
from conformance.ranks.launcher import Placement

from .catalogue import Workload
from .lineup import BenchSettings, Measurement


@dataclass(frozen=True)
class Survey:
    parts: list[str]
    torch: str
    cards: list[str]


def survey(settings: BenchSettings) -> Survey:
    try:
        (parts,) = run_on_ranks(partial(_parts, settings), world_size=1, timeout=max(settings.timeout, 60))
    except (RankFailed, UsageError) as error:
        raise UsageError(f"cannot load {settings.impl!r}: {error}") from None
    device = settings.device
    (machine,) = World(shared_launcher(), Placement(device)).survey()
    if device != "cpu" and not machine["cards"]:
        raise UsageError(f"--device {device}: torch {machine['torch']} finds no {device.upper()} device here; use cpu")
    return Survey(parts, machine["torch"], [card["name"] for card in machine["cards"]])


def hardware(found: Survey) -> dict[str, object]:
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "cards": found.cards,
        "python": platform.python_version(),
        "torch": found.torch,
    }


def run(workload: Workload, settings: BenchSettings, found: Survey) -> Measurement:
    """A step is done when its slowest rank is, and needs the memory of its largest."""
    if settings.device != "cpu" and len(found.cards) < workload.world_size:
        raise CannotRun(f"it needs {workload.world_size} cards, and there is {len(found.cards)}")
    ranks = run_on_ranks(partial(_measure, workload, settings), workload.world_size, settings.device, settings.timeout)
    seconds = {}
    for name in sorted(ranks[0].seconds):
        by_rank = [rank.seconds[name] for rank in ranks]
        seconds[name] = list(map(max, zip(*by_rank, strict=True)))
    peaks = {}
    for name in ranks[0].peak_bytes:
        peaks[name] = max(rank.peak_bytes[name] for rank in ranks)
    return replace(ranks[0], seconds=seconds, peak_bytes=peaks)


@cache
def _processor() -> str:
    return cpuinfo.get_cpu_info().get("brand_raw", platform.machine())


def _parts(settings: BenchSettings) -> list[str]:
    return claimed_parts(load(settings.impl))


def _measure(workload: Workload, settings: BenchSettings) -> Measurement:
    from .measure import measure  # imports torch

    return measure(workload, settings)
