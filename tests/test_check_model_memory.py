"""The memory of the model check, as the sum of PSS over this process and all beneath it.

`python -m tests.test_check_model_memory LAYERS WIDTH` prints it for a stack of square layers under DDP.
"""

import contextlib
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchcert import check_model, check_optimizer


def pss(pid):
    with contextlib.suppress(OSError, TypeError):  # it has just ended
        own = int(re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) * 1024
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
        return own + sum(map(pss, children))
    return 0


def peak_bytes(layers, width, steps):
    def watch():
        peak = 0
        while not done.wait(0.02):
            peak = max(peak, pss(os.getpid()))
        return peak

    done = Event()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            check_model(
                lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))),
                lambda rank, step: torch.randn(4, width),
                lambda model, inputs: model(inputs).square().mean(),
                DistributedDataParallel,
                world_size=2,
                steps=steps,
            )
        finally:
            done.set()
    return peak.result()


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's /proc")
@pytest.mark.slow
def test_a_rank_takes_a_few_times_the_model():
    small, large = peak_bytes(1, 8, steps=1), peak_bytes(8, 1024, steps=1)
    size, ranks = 8 * 1024 * 1024 * 4, 2
    assert 2 < (large - small) / ranks / size < 6.5


if __name__ == "__main__":
    layers, width = map(int, sys.argv[1:])
    check_optimizer(torch.optim.SGD)  # so that its fork server is counted too
    before = pss(os.getpid())
    print(f"{layers * width * (width + 1):,} parameters: {peak_bytes(layers, width, 3) / 1e9:.2f} GB", end="")
    print(f", of which {before / 1e9:.2f} GB before the call")
