"""What runs in a worker: set one workload up, and take its memory and its times."""

import gc
import pkgutil
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from conformance.ranks.hardware import finish

from .catalogue import Workload
from .lineup import BenchSettings, Call, Lineup, Measurement
from .memory import with_peak
from .turns import time_in_turns

_FIRST_CALLS = 3  # DDP rebuilds its buckets in the second step
_TINY_ROUNDS = 2


def measure(workload: Workload, settings: BenchSettings) -> Measurement:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(False)  # workers are set up for exact checks, and users train without this
    lineup: Lineup = pkgutil.resolve_name(f"{__package__}.workloads.{workload.builder}")(settings, *workload.arguments)
    calls, peaks = {}, {}
    for name, set_up in lineup.contenders.items():
        if lineup.memory == "life":
            calls[name], peaks[name] = with_peak(partial(_warmed_up, set_up), settings.device)
        else:
            calls[name] = set_up()
        if lineup.memory == "call":
            peaks[name] = with_peak(calls[name], settings.device)[1]  # doubles as the warm-up

    def line_up() -> None:
        if dist.is_initialized():
            dist.barrier()
        finish()

    gc.freeze()  # or a sweep over every contender's objects is charged to whichever turn it falls in
    rounds = settings.rounds or (_TINY_ROUNDS if settings.tiny else workload.rounds)
    return Measurement(time_in_turns(calls, rounds, line_up, finish), peaks, lineup.state_bytes, lineup.facts)


def _warmed_up(set_up: Callable[[], Call]) -> Call:
    call = set_up()
    for _ in range(_FIRST_CALLS):
        call()
    return call
