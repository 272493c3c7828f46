"""The peak memory of `check_training`, over all its processes: python -m tests.slow.memory (small | gpt2) STEPS"""

import contextlib
import sys
import threading
import time
from functools import partial

import psutil
import torch
from torch import nn

from torchcert import check_training

from ..loops import Loop, Tokens


class Small(Loop):
    def network(self):
        return nn.Sequential(nn.Embedding(13, 1000), *(nn.Linear(1000, 1000) for _ in range(10)), nn.Linear(1000, 13))

    def optimize(self):
        return torch.optim.AdamW(self.model.parameters())


class Gpt2(Small):
    def network(self):
        import transformers

        return transformers.GPT2LMHeadModel(transformers.GPT2Config())

    def loss(self, piece):
        return self.called(piece.ids, labels=piece.labels).loss


def batch(step):
    return Tokens(*torch.randint(13, (2, 12, 4)))


def watch(peak):
    while True:
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        peak[0] = max(peak[0], total)
        time.sleep(0.25)


if __name__ == "__main__":
    peak, started = [0], time.monotonic()
    threading.Thread(target=partial(watch, peak), daemon=True).start()
    build = {"small": Small, "gpt2": Gpt2}[sys.argv[1]]
    print(check_training(build, batch, steps=int(sys.argv[2]), world_sizes=[3], micro_batches=[1], timeout=600))
    print(f"peak of the summed PSS: {peak[0] / 1e9:.2f} GB, in {time.monotonic() - started:.0f} s")
