"""Raises a `UsageError` if user code imports its own `reference`, say, and would get torchcert's package of that name.

Workers have torchcert's packages loaded, so no finder is ever asked for them. Each way of importing is wrapped instead.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from conformance.errors import UsageError

from .locations import OWN_PACKAGES, ROOT

_refused: list[str] = []


@cache
def watch_imports() -> None:
    bootstrap = vars(importlib)["_bootstrap"]  # `import_module` looks `_gcd_import` up there at each call
    statement, by_name, find_spec = builtins.__import__, bootstrap._gcd_import, importlib.util.find_spec

    def watched_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level == 0:
            _on_import(name, fromlist or ())
        return statement(name, globals, locals, fromlist, level)

    def watched_by_name(name: str, package: str | None = None, level: int = 0) -> ModuleType:
        if level:
            _on_import(f"{package}.{name}")
        else:
            _on_import(name)
        return by_name(name, package, level)

    def watched_find_spec(name: str, package: str | None = None) -> ModuleSpec | None:
        _on_import(name)
        return find_spec(name, package)

    builtins.__import__ = watched_statement
    bootstrap._gcd_import, importlib.util.find_spec = watched_by_name, watched_find_spec


def require_none_imported() -> None:
    """Raise the first clash again. The implementation, or a check that expects an exception, may have caught it."""
    if _refused:
        raise UsageError(_refused[0])


def require_unambiguous(name: str, members: Sequence[str] = (), folders: Sequence[str] = ()) -> None:
    """Raises if a package on the import path, wherever it stands there, could have been meant by `name`."""
    top, *below = name.split(".")
    if top not in OWN_PACKAGES or (top in sys.modules and not _is_ours(vars(sys.modules[top]))):
        return
    for spec in found(top, folders):
        inside = list(spec.submodule_search_locations or ())
        holds_it = any(PathFinder.find_spec(part, inside) for part in below[:1] or members)
        # A folder without `__init__.py` is mostly no package, and pickle imports the suite's classes by name.
        if holds_it or (spec.origin and not (top == "conformance" and below)):
            place = spec.origin or inside[0]
            _refused.append(f"{place} has the name of one of torchcert's packages, {top}: rename it or nest it")
            raise UsageError(_refused[-1])


def found(top: str, folders: Sequence[str] = ()) -> Iterator[ModuleSpec]:
    """The modules of this name other than torchcert's: on the path, in `folders`, or as an editable install."""
    specs = [PathFinder.find_spec(top, [str(entry)]) for entry in (*folders, *sys.path)]
    for finder in list(sys.meta_path):
        if finder is not PathFinder and hasattr(finder, "find_spec"):
            specs.append(finder.find_spec(top, None))
    for spec in specs:
        if spec is not None and not (spec.origin and _is_a_copy(Path(spec.origin), top)):
            yield spec


def _on_import(name: object, members: Sequence[str] = ()) -> None:
    if isinstance(name, str) and name.partition(".")[0] in OWN_PACKAGES and _asked_by_a_user(sys._getframe(2)):
        require_unambiguous(name, members)


def _asked_by_a_user(frame: FrameType | None) -> bool:
    """Whether the import comes from user code. Frames of the standard library count as their caller's.

    torch does not count, since it imports the modules of what it compiles, torchcert's among them.
    """
    while frame is not None and _package(frame.f_globals) in sys.stdlib_module_names:
        frame = frame.f_back
    return frame is None or not (_is_ours(frame.f_globals) or _package(frame.f_globals) == "torch")


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_ours(namespace: dict[str, Any]) -> bool:
    top = _package(namespace)
    return top in OWN_PACKAGES and _lies_in(namespace.get("__file__") or "/", top)


@cache  # pickle asks for each class in each case
def _lies_in(file: str, top: str) -> bool:
    return Path(file).resolve().is_relative_to(ROOT / top)


@cache
def _is_a_copy(origin: Path, top: str) -> bool:
    """A checkout and the same release installed are both ours."""

    def contents(folder: Path) -> dict[Path, bytes]:
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.py")}

    folder = origin.resolve().parent
    return origin.name == "__init__.py" and (folder == ROOT / top or contents(folder) == contents(ROOT / top))
