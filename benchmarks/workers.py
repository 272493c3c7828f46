"""Hands work to fresh workers, so that a crash or a hang costs one workload and none inherits another's heap."""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache, partial

import cpuinfo

from conformance.errors import CannotRun, RankFailed, UsageError
from conformance.implementation import claimed_parts, load
from conformance.ranks import run_on_ranks

from .catalogue import Workload
from .lineup import BenchSettings, Measurement


@dataclass(frozen=True)
class Survey:
    parts: list[str]
    torch: str
    cards: list[str]


def survey(settings: BenchSettings) -> Survey:
    try:
        (found,) = run_on_ranks(partial(_survey, settings), world_size=1, timeout=max(settings.timeout, 60))
    except (RankFailed, UsageError) as error:
        raise UsageError(f"cannot load {settings.impl!r}: {error}") from None
    if settings.device == "cuda" and not found.cards:
        raise UsageError(f"--device cuda: torch {found.torch} finds no CUDA device here; use --device cpu")
    return found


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
    if settings.device == "cuda" and len(found.cards) < workload.world_size:
        raise CannotRun(f"it needs {workload.world_size} cards, and there is {len(found.cards)}")
    ranks = run_on_ranks(partial(_measure, workload, settings), workload.world_size, settings.device, settings.timeout)
    seconds = {
        name: [max(times) for times in zip(*(rank.seconds[name] for rank in ranks), strict=True)]
        for name in sorted(ranks[0].seconds)
    }
    peaks = {name: max(rank.peak_bytes[name] for rank in ranks) for name in ranks[0].peak_bytes}
    return replace(ranks[0], seconds=seconds, peak_bytes=peaks)


@cache
def _processor() -> str:
    return cpuinfo.get_cpu_info().get("brand_raw", platform.machine())


def _survey(settings: BenchSettings) -> Survey:
    import torch

    count = torch.cuda.device_count() if settings.device == "cuda" else 0
    cards = [torch.cuda.get_device_name(index) for index in range(count)]
    return Survey(claimed_parts(load(settings.impl)), str(torch.__version__), cards)


def _measure(workload: Workload, settings: BenchSettings) -> Measurement:
    from .measure import measure  # imports torch

    return measure(workload, settings)
