"""The wall time of a whole `torchcert run`, against one launch of the same script by torchrun."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec

from conformance.errors import CannotRun
from conformance.loading.locations import ROOT

from ..catalogue import OWN, TORCHRUN
from ..lineup import BenchSettings, Lineup
from .certify import command_environment

_PRELOADS = ["--preload=transformers.trainer", "--preload=transformers.models.llama.modeling_llama"]
_SCRIPTS = {
    "small": ("tests/training/scripts/train.py", ["--resume=--resume {folder}"]),
    "transformers": ("tests/slow/scripts/with_transformers.py", ["--resume=--resume {checkpoint}", *_PRELOADS]),
}


def run(settings: BenchSettings, name: str) -> Lineup:
    if name == "transformers" and find_spec("transformers") is None:
        raise CannotRun("this workload needs packages that are missing: pip install '.[libraries]'")
    script, options = _SCRIPTS[name]
    variables = command_environment()

    def launch(command: list[str], batch: str, micro_batches: str, out: str) -> None:
        arguments = [str(ROOT / script), "--batch-size", batch, "--accumulate", micro_batches, "--out", out]
        with tempfile.TemporaryDirectory() as folder:
            ended = subprocess.run(
                [sys.executable, *command, *arguments], cwd=folder, env=variables, capture_output=True
            )
        if ended.returncode:
            output = (ended.stdout + ended.stderr).decode(errors="replace")
            raise CannotRun(f"{' '.join(command)} exited with {ended.returncode}:\n{output[-2000:].rstrip()}")

    def check() -> None:
        launch(["-m", "conformance", "run", *options], "{batch}", "{micro_batches}", "{folder}")

    def torchrun() -> None:
        launch(["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"], "6", "1", ".")

    return Lineup({OWN: lambda: check, TORCHRUN: lambda: torchrun}, memory=None)
