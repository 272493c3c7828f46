import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from conformance.ranks import shared_launcher
from conformance.runner.settings import WORKER_MODULES

ROOT = Path(__file__).parent.parent


def suite_launcher():
    return shared_launcher(WORKER_MODULES)


@dataclass
class Result:
    code: int
    output: str
    report: Path

    @property
    def certificate(self):
        return json.loads((self.report / "certificate.json").read_text())

    @property
    def clauses(self):
        return {clause["id"]: clause for clause in self.certificate["clauses"]}


def run(command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, text=True, errors="replace", capture_output=True, timeout=900)
    return Result(done.returncode, done.stdout + done.stderr, Path(cwd) / "torchcert-report")


def torchcert(*arguments):
    return [sys.executable, "-P", "-m", "conformance", *map(str, arguments)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def processes_in(folder):
    """The ids of the live processes whose working folder this is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [int(link.parent.name)] if link.readlink() == folder else []
        except OSError:
            continue
    return found


@pytest.fixture(scope="module")
def one_rank():
    """A default process group in the test's own process."""
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def certify(tmp_path):
    """`torchcert certify`, in a folder of the test's own."""
    return lambda *arguments, env=None: run(torchcert("certify", *arguments), tmp_path, env)
