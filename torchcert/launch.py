"""The entry point. Our packages have common names, so it first makes sure that they are the ones imported."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("reference", "conformance", "properties")


def shadowed(names: Iterable[str] = _PACKAGES) -> str:
    """A message if importing one of these names would not find torchcert's package. Otherwise an empty string."""
    for name in names:
        spec = importlib.util.find_spec(name)
        origin = spec and spec.origin
        if not origin or Path(origin).resolve().parent != _ROOT / name:
            found = origin or "nothing"
            return f"`import {name}` finds {found} in place of torchcert's package of that name: rename it or nest it"
    return ""


def prefer_own_packages() -> None:
    """Make the names of torchcert's packages mean those packages. Not for a user's process, where they may be taken."""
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
