"""The entry point. Our packages have common names, so it first makes sure that they are the ones imported."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("reference", "conformance", "properties")


def shadowed(names: Iterable[str] = _PACKAGES) -> str:
    """Says which of our packages an import would not find, if any."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None or Path(spec.origin).resolve().parent != _ROOT / name:
            found = spec.origin if spec and spec.origin else "nothing"
            return f"`import {name}` finds {found} in place of torchcert's package of that name: rename it or nest it"
    return ""


def prefer_own_packages() -> None:
    """For a process of our own. Every other package is found as before."""
    sys.path.insert(0, str(_ROOT))
    try:
        import conformance  # noqa: F401  (it imports nothing else)
    finally:
        sys.path.remove(str(_ROOT))
    if not shadowed(["conformance"]):
        from conformance.loading import locations

        locations.use_own(*_PACKAGES)


def main() -> int:
    prefer_own_packages()
    message = shadowed()
    if message:
        print(f"torchcert: {message}", file=sys.stderr)
        return 2
    from conformance import cli

    return cli.main()
