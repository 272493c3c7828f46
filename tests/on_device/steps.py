"""The steps, as commands. Those that show the most in the least time come first."""

import os
import sys
from pathlib import Path

from .carried import FOLDER, ROOT

_HERE = Path(__file__).resolve().parent
_PYTORCH_PARTS = ("named_optimizer", "functional", "replicate")
_PARTS = (*_PYTORCH_PARTS, "trainer")
_WORKLOADS = {"named": ["named.*"], "functional": ["functional.*"], "ranks": ["replicate.*", "trainer.*"]}


def commands(device, out, reduced, for_gate):
    """By name. Each writes into the folder of that name in `out`."""

    def gate(name, impl, parts, quick=reduced, level="strict"):
        options = [f"--impl={impl}", *(f"--part={part}" for part in parts), f"--level={level}", f"--device={device}"]
        options += ["--share-devices", *(["--profile=quick", "--allow-partial"] if quick else []), *for_gate]
        return name, [ROOT / "ci" / "gate.py", *options, f"--report={out / name}"]

    def tests(name):
        return name, ["-m", "pytest", "-v", "-rA", "-p", "no:cacheprovider", _HERE / f"{name}.py"]

    def benchmarks(name, globs):
        options = [f"--device={device}", *(f"--only={glob}" for glob in globs), *(["--tiny"] if reduced else [])]
        return name, ["-m", "benchmarks", *options, f"--out={out / name}"]

    listed = [
        gate("quick", "reference", _PARTS, quick=True),
        tests("faults"),
        tests("checks"),
        *(gate(f"reference.{part}", "reference", [part]) for part in _PARTS),
        *(gate(f"pytorch.{part}", "torch", [part], level="core") for part in _PYTORCH_PARTS),
        *(benchmarks(f"benchmarks.{name}", globs) for name, globs in _WORKLOADS.items()),
    ]
    return {name: [sys.executable, *map(str, arguments)] for name, arguments in listed}


def environment(device):
    path = os.pathsep.join(filter(None, [str(ROOT), str(FOLDER), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return os.environ | own | {"TORCHCERT_DEVICE": device}
