"""The entry point. Our packages have common names, so it first makes sure that they are the ones imported."""

import importlib
import importlib.util
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("reference", "conformance", "properties")


def shadowed() -> str:
    """Says which of our packages an import would not find, if any."""
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None or Path(spec.origin).resolve().parent != _ROOT / name:
            found = spec.origin if spec and spec.origin else "nothing"
            return f"`import {name}` finds {found} in place of torchcert's package of that name: rename it or nest it"
    return ""


def prefer_own_packages() -> None:
    """For a process of our own. The implementation is imported elsewhere, with the user's own path."""
    sys.path.insert(0, str(_ROOT))


def main() -> int:
    prefer_own_packages()
    if message := shadowed():
        print(f"torchcert: {message}", file=sys.stderr)
        return 2
    return importlib.import_module("conformance.cli").main()
