"""Finds, loads and identifies an implementation. Loading runs its code, so a run does that only in workers."""

import importlib
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.errors import UsageError

from . import locations, name_clashes, preloading, sources
from .locations import ROOT

PARTS = {
    "named_optimizer": ("NamedOptimizer",),
    "functional": ("functional_optim_map", "register_functional_optim", "as_functional_optim"),
    "replicate": ("replicate",),
    "trainer": ("make_trainer",),
}
CLAUSE_PREFIXES = {
    "named": "named_optimizer",
    "functional": "functional",
    "replicate": "replicate",
    "trainer": "trainer",
}
ADAPTERS = ROOT / "conformance" / "adapters"
_PUBLIC_NAMES = list(itertools.chain.from_iterable(PARTS.values()))


def bundled() -> dict[str, str]:
    """Bundled name to module. `adapters/torch_dcp.py` is `torch-dcp`."""
    modules = {"reference": "reference"}
    for path in sorted(ADAPTERS.glob("[a-z]*.py"), key=lambda path: path.stem):
        modules[path.stem.replace("_", "-")] = f"conformance.adapters.{path.stem}"
    return modules


def absolute(spec: str) -> str:
    """The same implementation, named so that it is found from any folder."""
    if _is_path(spec):
        return str(Path(spec).resolve())
    return spec


@cache
def load(spec: str, folder: str = ".") -> ModuleType:
    """Import a bundled name, a `.py` path, or a module name, which is also looked for in `folder`."""
    locations.use_own("reference")
    if spec in bundled():
        return importlib.import_module(bundled()[spec])
    name_clashes.watch_imports()
    sources.watch_loading()
    try:
        if not _is_path(spec):
            name_clashes.require_unambiguous(spec, folders=[str(Path(folder).resolve())])
        return import_module(spec, folder)
    finally:
        name_clashes.require_none_imported()


@cache
def import_module(spec: str, folder: str = ".") -> ModuleType:
    """A user's `.py` path, or a module name, which is looked for in `folder` first."""
    if _is_path(spec):
        return _load_file(Path(spec).resolve())
    sys.path.insert(0, str(Path(folder).resolve()))
    return importlib.import_module(spec)


def claimed_parts(module: ModuleType) -> list[str]:
    """The parts for which the module defines all the names."""
    claimed = []
    for part, names in PARTS.items():
        lacking = [name for name in names if not hasattr(module, name)]
        if not lacking:
            claimed.append(part)
        elif len(lacking) < len(names):
            raise UsageError(f"it has only some of the names of the part {part}, and lacks {', '.join(lacking)}")
    if not claimed:
        wanted = "; ".join(", ".join(names) for names in PARTS.values())
        raise UsageError(f"it claims no part: define the names of at least one ({wanted})")
    for part in claimed:
        for name in PARTS[part]:
            if name != "functional_optim_map" and not callable(getattr(module, name)):
                raise UsageError(f"its {name} is a {type(getattr(module, name)).__name__}, which cannot be called")
    return claimed


@cache
def loaded(spec: str, folder: str) -> sources.SourceTracker:
    """Load the implementation, and return the tracker of its sources.

    The first call must come before any check, since some checks register optimizers of their own in its map.
    """
    preloading.require_success()
    unrelated_modules = preloading.other_modules()
    module = load(spec, folder)
    public_objects = [getattr(module, name, None) for name in _PUBLIC_NAMES]
    optimizer_map = getattr(module, "functional_optim_map", None)
    if isinstance(optimizer_map, Mapping):
        public_objects += optimizer_map.values()
    defining_modules = [inspect.getmodule(item) for item in public_objects if item is not None]
    return sources.SourceTracker(module, defining_modules, unrelated_modules)


def identify(spec: str, folder: str) -> dict[str, Any]:
    """What a certificate records about an implementation, and the `sources` that must not change during the run."""
    if spec == "reference":
        _require_no_users_reference(folder)
    tracker = loaded(spec, folder)
    module = load(spec, folder)
    parts = claimed_parts(module)
    files = tracker.take_new()
    return {"path": module.__file__, "parts": parts, **sources.fingerprint(files), "sources": files}


def _require_no_users_reference(folder: str) -> None:
    """`--impl reference` is ambiguous if the user has a module of that name that looks like an implementation."""
    wanted = "|".join(_PUBLIC_NAMES)
    for spec in name_clashes.found("reference", [str(Path(folder).resolve())]):
        file = Path(spec.origin or "")
        if file.is_file() and re.search(rf"\b({wanted})\b|import \*", file.read_text(errors="replace")):
            raise UsageError(f"that is the name of torchcert's own. For yours, give its path, {file}")


def _is_path(spec: str) -> bool:
    return spec.endswith(".py") or "/" in spec


def _load_file(path: Path) -> ModuleType:
    file = path
    if path.is_dir():
        file = path / "__init__.py"
    if not file.is_file() or file.suffix != ".py":
        raise UsageError(f"{file} is not a Python file that exists")
    module_path = file
    if file.name == "__init__.py":
        module_path = file.parent
    sys.path.insert(0, str(module_path.parent))
    # Under its own name it can be pickled, and imported by its neighbours. But it must not displace another module.
    name = module_path.stem.replace(".", "_")
    if _means_another_module(name, file):
        name = f"_certified_{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _means_another_module(name: str, file: Path) -> bool:
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin != str(file)
