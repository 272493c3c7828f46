"""The versions of the distributions that an implementation imported."""

import importlib.metadata
import sys
from collections.abc import Iterable

from conformance.loading.locations import OWN_PACKAGES
from conformance.loading.sources import Package, Trace
from conformance.text import printable


def versions(traces: Iterable[Trace]) -> dict[str, str]:
    packages = [trace for trace in traces if isinstance(trace, Package) and trace.name not in OWN_PACKAGES]
    if not packages:
        return {}
    usual = list(sys.path)
    # The implementation may have added to the path of its workers. Nothing is imported from there. They come
    # last, since one may be a folder of vendored copies, as setuptools has.
    sys.path += sorted({package.home for package in packages} - {"", *usual})
    try:
        owners = importlib.metadata.packages_distributions()
        names = sorted({name for package in packages for name in owners.get(package.name, ()) if name})
        return {printable(name): printable(str(importlib.metadata.version(name))) for name in names}
    except (OSError, ValueError, KeyError, importlib.metadata.PackageNotFoundError):
        return {}  # damaged metadata of some other distribution must not cost the certificate
    finally:
        sys.path[:] = usual
