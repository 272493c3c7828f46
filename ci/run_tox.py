"""Runs tox with the arguments given, and needs only Python: the first call installs tox under `.tox/`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    home = ROOT / ".tox" / "bootstrap"
    tox = home / "bin" / "tox"
    if not tox.exists():
        venv.create(home, with_pip=True, clear=True)
        install = [str(home / "bin" / "python"), "-m", "pip", "install", "-q", "-c", str(ROOT / "ci/constraints.txt")]
        subprocess.run([*install, "tox"], check=True)
    os.execv(tox, [str(tox), "-c", str(ROOT / "tox.ini"), *sys.argv[1:]])
