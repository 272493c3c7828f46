"""The packages that a machine with only torch, NumPy, pytest and Hypothesis lacks. All are pure Python."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".carried"
_PACKAGES = ("cloudpickle", "pytest-benchmark", "py-cpuinfo2")


def pack():
    shutil.rmtree(FOLDER, ignore_errors=True)
    for_any_machine = ["--only-binary=:all:", "--implementation=py", "--abi=none", "--platform=any", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-c", ROOT / "ci" / "constraints.txt"]
    return subprocess.run([*pip, *for_any_machine, "--target", FOLDER, *_PACKAGES]).returncode
