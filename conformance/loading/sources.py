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
    """A user's file is compiled from the very bytes that are noted. A `.pyc` may be stale within one second."""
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
    """In a worker: the files and packages of one implementation.

    `definers` are the modules that define its public names. `before` are those that were there before it was loaded.
    """

    def __init__(self, module: ModuleType, definers: Iterable[ModuleType | None], before: Iterable[str]) -> None:
        self._module, self._definers = module, [module, *definers]
        used = [*self._definers, *(value for value in vars(module).values() if type(value) is ModuleType)]
        self._not_its_own = set(before) - {one.__name__.partition(".")[0] for one in used if one}
        self._reported: set[Source] = set()
        self._seen = (0, 0)

    def take_new(self) -> frozenset[LoadedCode]:
        """What was loaded since the last call."""
        if self._seen == (now := (len(sys.modules), len(_compiled))):
            return frozenset()
        self._seen, hashed = now, self._hashed()
        found = {Source(path, digest, path in hashed) for path, digest in list(_compiled)}
        unread = hashed - {source.path for source in found | self._reported}
        found |= {Source(path, _digest(path.read_bytes()), True) for path in unread if path.is_file()}
        found -= self._reported
        self._reported |= found
        return frozenset({*found, *self._packages()})

    def _packages(self) -> Iterator[Package]:
        for name, module in list(sys.modules.items()):
            if "." not in name and name not in self._not_its_own and name not in sys.stdlib_module_names:
                file = getattr(module, "__dict__", {}).get("__file__")
                path = Path(file) if isinstance(file, str) else None  # a namespace package has none
                yield Package(name, str(path.parents[path.stem == "__init__"]) if path and path.is_absolute() else "")

    def _hashed(self) -> set[Path]:
        """The definers, and all that was loaded from beside or beneath the module."""
        files = [getattr(module, "__file__", None) for module in self._definers]
        if self._module.__file__ and not self._module.__name__.startswith("conformance."):
            home, package = Path(self._module.__file__).parent, self._module.__name__.partition(".")[0]
            for name, module in list(sys.modules.items()):
                file, top = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
                if isinstance(file, str) and (top == package or _is_beside(file, top, home)):
                    files.append(file)
        return {Path(file).absolute() for file in files if file}


def _is_beside(file: str, top: str, home: Path) -> bool:
    within = file.startswith(f"{home}/{top}/") or file == f"{home}/{top}.py"
    return within and "site-packages" not in home.parts and top not in OWN_PACKAGES


def _is_installed(path: Path) -> bool:
    folders = (Path(sysconfig.get_path("stdlib")), *(ROOT / name for name in OWN_PACKAGES))
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(
        path.is_relative_to(folder) for folder in folders
    )


def fingerprint(traces: Iterable[LoadedCode], all_here: bool = True) -> dict[str, str | int]:
    """The certificate's hash. Raises `CannotRun` unless every worker loaded what is on disk now.

    Without `all_here`, a file that does not exist may be another machine's.
    """
    digests: dict[Path, str] = {}
    contents: dict[Path, bytes] = {}
    for source in sorted((trace for trace in traces if isinstance(trace, Source)), key=lambda source: source.path):
        content = source.path.read_bytes() if source.path.is_file() else None
        lost = content is None and source.hashed and all_here
        first = digests.setdefault(source.path, source.digest if content is None else _digest(content))
        if lost or first != source.digest:
            raise CannotRun(f"{source.path} changed during the run, so no one version of it was checked: run again")
        if source.hashed and content is not None:
            contents[source.path] = content
    joined = b"".join(hashlib.sha256(content).digest() for content in sorted(contents.values()))
    return {"sha256": _digest(joined), "source_files": len(contents)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
