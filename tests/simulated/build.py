"""Compiles the device, and gives the environment in which `import torch` loads it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILER = os.environ.get("CXX", "c++")


def has_compiler():
    return shutil.which(COMPILER) is not None


def library():
    """Built once for each version of the sources and of torch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    digest = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    built = HERE.parent.parent / "build" / "simulated" / f"{digest}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        unfinished = built.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include", "-L", torch / "lib"]
        subprocess.run([COMPILER, *options, HERE / "kernels.cpp", "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
        unfinished.rename(built)
    return built


def variables(cards=4):
    """Torch finds the device by its entry point, as it finds a vendor's."""
    path = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "SIMULATED_LIBRARY": str(library()), "SIMULATED_CARDS": str(cards)}
