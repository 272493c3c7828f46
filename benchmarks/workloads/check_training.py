"""The wall time of `check_training` with its defaults, on a small transformer under DDP."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from conformance.errors import CannotRun
from torchcert import check_training

from ..catalogue import OWN, UNIT
from ..lineup import BenchSettings, Call, Lineup
from .certify import command_environment, unit


class _Loop:
    def __init__(self, setup: Any) -> None:
        layers = (nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True) for _ in range(2))
        self.model = nn.Sequential(nn.Embedding(50, 32), *layers, nn.Linear(32, 50)).to(setup.device)
        self.ddp, self.rank = nn.parallel.DistributedDataParallel(self.model), setup.rank
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, batches: list[Tensor]) -> None:
        self.optimizer.zero_grad()
        for tokens in batches:
            (nn.functional.cross_entropy(self.ddp(tokens).flatten(0, 1), tokens.flatten()) / len(batches)).backward()
        self.optimizer.step()

    def weights(self) -> dict[str, Any]:
        return self.model.state_dict()

    def save(self, folder: Path) -> None:
        if self.rank == 0:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "state.pt")

    def load(self, folder: Path) -> None:
        weights, state = torch.load(folder / "state.pt")
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


def _batch(step: int) -> Tensor:
    return torch.randint(50, (12, 8))


def check(device: str) -> None:
    check_training(_Loop, _batch, device=device)


def run(settings: BenchSettings, later: bool) -> Lineup:
    """Each call is made by a script. A first call is the whole of one, with Python's start and the import of torch."""
    source = f"from {__name__} import check\nwhile True: check({settings.device!r}); print(flush=True); input()"
    variables = command_environment()

    def start() -> subprocess.Popen[bytes]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        return wait(subprocess.Popen([sys.executable, "-c", source], env=variables, **pipes))

    def wait(script: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        if not (script.stdout and script.stdout.readline()):
            raise CannotRun(f"check_training did not pass, and its script ended with {script.wait()}")
        return script

    def again() -> Call:
        script = start()
        return lambda: script.stdin and script.stdin.write(b"\n") and wait(script)

    return Lineup({OWN: again if later else lambda: lambda: start().kill(), UNIT: unit}, memory=None)
