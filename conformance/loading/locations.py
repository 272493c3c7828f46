"""Makes an import find a package in a given folder, and changes nothing for the other packages there.

Putting the folder first on `sys.path` would not do. Once torchcert is installed, its folder is site-packages, and that
would hide a torch which the user has put on PYTHONPATH.
"""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OWN_PACKAGES = ("reference", "conformance", "properties", "torchcert")


class _Finder:
    def __init__(self) -> None:
        self.folders: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        return PathFinder.find_spec(name, [self.folders[name]])


_own = _Finder()  # for torchcert's packages
_callers = _Finder()  # in a worker, for the modules that the calling process had loaded
_followed: list[str] = []  # the path that `follow` was last given


def use_own(*names: str) -> None:
    """From now on these names mean torchcert's packages, whatever else is on the path."""
    _own.folders.update(dict.fromkeys(names, str(ROOT)))
    _install(_own)


def of_loaded_modules() -> dict[str, str]:
    """For each top-level module of this process, the folder in which it was found."""
    folders = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if "." in name or not isinstance(file, str):
            continue
        path = Path(file).absolute()
        if path.stem == "__init__":
            path = path.parent
        if path.name.partition(".")[0] == name:
            folders[name] = str(path.parent)
    return folders


def search_path() -> list[str]:
    """`sys.path`, for a process with another working folder."""
    return [str(Path(entry).absolute()) for entry in sys.path]


def follow(path: list[str], folders: Mapping[str, str]) -> None:
    """Import as another process would, given its `search_path()` and `of_loaded_modules()`."""
    added = [entry for entry in sys.path if _followed and entry not in _followed and entry not in path]
    sys.path[:] = [*path, *added]  # a library may have made a folder of its own
    _followed[:] = path
    _callers.folders = dict(folders)
    _install(_callers)


def _install(finder: _Finder) -> None:
    if finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
