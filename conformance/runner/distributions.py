"""The versions of the distributions that an implementation imported."""

import importlib.metadata
import sys
from collections.abc import Iterable

from conformance.loading.locations import OWN_PACKAGES
from conformance.loading.sources import LoadedCode, Package
from conformance.text import printable


def versions(loaded: Iterable[LoadedCode]) -> dict[str, str]:
    packages = [item for item in loaded if isinstance(item, Package) and item.name not in OWN_PACKAGES]
    if not packages:
        return {}
    original_path = list(sys.path)
    # The implementation may have added folders to the path of its workers. Only their metadata is read here. They
    # come last, since one may be a folder of vendored copies, as setuptools has.
    sys.path += sorted({package.home for package in packages} - {"", *original_path})
    try:
        distributions_by_package = importlib.metadata.packages_distributions()
        names: set[str] = set()
        for package in packages:
            names.update(filter(None, distributions_by_package.get(package.name, ())))
        found = {}
        for name in sorted(names):
            found[printable(name)] = printable(str(importlib.metadata.version(name)))
        return found
    except (OSError, ValueError, KeyError, importlib.metadata.PackageNotFoundError):
        return {}  # damaged metadata of some other distribution must not prevent the certificate
    finally:
        sys.path[:] = original_path
