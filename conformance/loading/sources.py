"""Ties a certificate's hash to the code that ran. Workers report what they load, and all of it must agree."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from conformance.errors import CannotRun

from .locations import OWN_PACKAGES, ROOT


@dataclass(frozen=True)
class Source:
    """A file as one worker loaded it. Those that are not `hashed` are the user's libraries elsewhere."""

    path: Path
    digest: str
    hashed: bool


@dataclass(frozen=True)
class Package:
    """A top-level module that the implementation imported, and the folder that it was found in."""

    name: str
    home: str


LoadedCode = Source | Package

_compiled: set[tuple[Path, str]] = set()


@cache
def watch_loading() -> None:
    """From now on, compile users' files from the bytes that are hashed. A `.pyc` misses an edit within a second."""
    cached_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = Path(loader.path)
        if _is_installed(path) or name.partition(".")[0] == "torch":
            return cached_code(loader, name)
        content = loader.get_data(loader.path)
        _compiled.add((path.absolute(), _digest(content)))
        return loader.source_to_code(content, loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


class SourceTracker:
    """In a worker: tracks the files and packages that one implementation loads.

    `definers` are the modules that define its public names. `before` are the names of those that were loaded before it.
    """

    def __init__(self, module: ModuleType, definers: Iterable[ModuleType | None], before: Iterable[str]) -> None:
        self._module = module
        self._definers = [module, *filter(None, definers)]
        # A package that was loaded before it counts as its own only if it visibly uses that package.
        imported = [value for value in vars(module).values() if type(value) is ModuleType]
        self._unrelated = set(before)
        for used in (*self._definers, *imported):
            self._unrelated.discard(used.__name__.partition(".")[0])
        self._reported: set[Source] = set()
        self._counts = (0, 0)  # of modules and of compiled files, at the last call of `take_new`

    def take_new(self) -> frozenset[LoadedCode]:
        """The files that were loaded since the last call, and all the packages. Empty if nothing was loaded."""
        counts = (len(sys.modules), len(_compiled))
        if counts == self._counts:
            return frozenset()
        self._counts = counts
        hashed = self._files_to_hash()
        found = {Source(path, digest, path in hashed) for path, digest in list(_compiled)}
        # Installed files do not go through `watch_loading`, so they are read here.
        for path in hashed - {source.path for source in found | self._reported}:
            if path.is_file():
                found.add(Source(path, _digest(path.read_bytes()), hashed=True))
        found -= self._reported
        self._reported |= found
        return frozenset({*found, *self._packages()})

    def _packages(self) -> Iterator[Package]:
        for name, module in list(sys.modules.items()):
            if "." in name or name in self._unrelated or name in sys.stdlib_module_names:
                continue
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not Path(file).is_absolute():  # a namespace package has no file
                yield Package(name, "")
            elif Path(file).stem == "__init__":
                yield Package(name, str(Path(file).parent.parent))
            else:
                yield Package(name, str(Path(file).parent))

    def _files_to_hash(self) -> set[Path]:
        """Those of the definers, and all that was loaded from the module's package or from beside it."""
        files = [getattr(module, "__file__", None) for module in self._definers]
        if self._module.__file__ and not self._module.__name__.startswith("conformance."):
            home = Path(self._module.__file__).parent
            package = self._module.__name__.partition(".")[0]
            for name, module in list(sys.modules.items()):
                file = getattr(module, "__dict__", {}).get("__file__")
                top = name.partition(".")[0]
                if isinstance(file, str) and (top == package or _is_beside(file, top, home)):
                    files.append(file)
        return {Path(file).absolute() for file in files if file}


def _is_beside(file: str, top: str, home: Path) -> bool:
    within = file.startswith(f"{home}/{top}/") or file == f"{home}/{top}.py"
    return within and "site-packages" not in home.parts and top not in OWN_PACKAGES


def _is_installed(path: Path) -> bool:
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(path.is_relative_to(ROOT / name) for name in OWN_PACKAGES)


def fingerprint(loaded: Iterable[LoadedCode], all_here: bool = True) -> dict[str, str | int]:
    """The certificate's hash. Raises `CannotRun` unless every worker loaded what is on disk now.

    Without `all_here`, a file that does not exist may be another machine's.
    """
    digests: dict[Path, str] = {}
    contents: dict[Path, bytes] = {}
    files = [item for item in loaded if isinstance(item, Source)]
    for source in sorted(files, key=lambda source: source.path):
        content = None
        if source.path.is_file():
            content = source.path.read_bytes()
            digests.setdefault(source.path, _digest(content))
        else:
            digests.setdefault(source.path, source.digest)  # then the workers must at least agree with each other
        deleted = content is None and source.hashed and all_here
        if deleted or digests[source.path] != source.digest:
            raise CannotRun(f"{source.path} changed during the run, so no one version of it was checked: run again")
        if source.hashed and content is not None:
            contents[source.path] = content
    joined = b"".join(hashlib.sha256(content).digest() for content in sorted(contents.values()))
    return {"sha256": _digest(joined), "source_files": len(contents)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
