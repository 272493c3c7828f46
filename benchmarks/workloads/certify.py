"""The wall time of a whole `certify` command, against one test of the kind that it replaces."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

from conformance.errors import CannotRun
from conformance.loading.locations import ROOT
from conformance.ranks import environment

from ..catalogue import OWN, UNIT
from ..lineup import BenchSettings, Call, Lineup


def run(settings: BenchSettings, profile: str, part: str | None = None) -> Lineup:
    folder = settings.out / f"certificate-{part or profile}"
    certificate = folder / "certificate.json"
    command = [sys.executable, "-m", "conformance", "certify", "--impl", settings.impl, "--profile", profile]
    command += ["--device", settings.device, "--report", str(folder)]
    if part:
        command += ["--part", part]
    if settings.tiny:
        command += ["--only", "*.step"]
    variables = command_environment()
    facts: dict[str, object] = {}

    def certify() -> None:
        certificate.unlink(missing_ok=True)
        ended = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        # A failed certification ran to its end too, and its verdict is shown.
        if ended.returncode not in (0, 1) or not certificate.exists():
            raise CannotRun(f"certify exited with {ended.returncode}:\n{ended.stdout[-2000:].rstrip()}")
        issued = json.loads(certificate.read_text())
        facts["verdict"] = issued["verdict"]
        for key in ("cases", "cases_on_ranks"):
            facts[key] = sum(clause[key] for clause in issued["clauses"])

    return Lineup({OWN: lambda: certify, UNIT: unit}, memory=None, facts=facts)


def command_environment() -> dict[str, str]:
    """To be taken before PyTorch's test harness and our own pytest session write to it."""
    return environment.inherited() | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}


def unit() -> Call:
    if find_spec("expecttest") is None:
        raise CannotRun("PyTorch's MultiProcessTestCase needs a package that is missing: pip install expecttest")
    from .two_rank_test import run_test  # off the clock: a test file pays for this import only once

    return run_test
