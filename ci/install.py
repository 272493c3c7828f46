"""Fills a tox environment. Torch is installed once, in a folder that all environments borrow it from.

Arguments are extras of the package. TORCHCERT_DEPS holds further arguments for pip, and TORCHCERT_TORCH a version.
"""

import compileall
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HERE = Path(sys.prefix)


def pip_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "-qq", "-c", str(HERE / "constraints.txt"), *arguments]
    if subprocess.run(command).returncode:
        sys.exit(2)  # as for an implementation that cannot be loaded: 1 would say that it failed


def borrow_torch(version: str) -> None:
    # Tools such as Hypothesis take all code outside a folder of this name for the project's own, and parse it.
    shared = HERE.parent / f"torch-{version}-{sys.implementation.cache_tag}" / "site-packages"
    if not (shared / "complete").exists():
        print(f"Installing torch {version}, once for all environments", flush=True)
        pip_install("--upgrade", "--no-compile", "--target", str(shared), "torch")
        compileall.compile_dir(shared, quiet=2, workers=0)  # pip would use one core
        (shared / "complete").touch()
    Path(sysconfig.get_path("purelib"), "shared-torch.pth").write_text(f"{shared}\n")


def main(extras: list[str]) -> None:
    pins = (ROOT / "ci" / "constraints.txt").read_text()
    (pinned,) = re.findall(r"(?m)^torch==(.*)$", pins)
    version = os.environ.get("TORCHCERT_TORCH") or pinned
    pins = pins.replace(f"torch=={pinned}", f"torch=={version}")
    (HERE / "constraints.txt").write_text(pins)
    borrow_torch(version)

    users_arguments = shlex.split(os.environ.get("TORCHCERT_DEPS", ""))
    request = repr((pins, extras, (ROOT / "pyproject.toml").read_text()))
    done = HERE / "installed"
    # The user's arguments may name folders whose contents have changed, so they are always installed again.
    if users_arguments or not done.exists() or done.read_text() != request:
        package = str(ROOT)
        if extras:
            package += f"[{','.join(extras)}]"
        pip_install("-e", package, *users_arguments)
        done.write_text(request)


if __name__ == "__main__":
    main(sys.argv[1:])
