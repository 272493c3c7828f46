"""Finds, loads and identifies an implementation. Loading runs its code, so a run does that only in workers."""

import importlib
import importlib.util
import inspect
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


def bundled() -> dict[str, str]:
    """Bundled name to module. `adapters/torch_dcp.py` is `torch-dcp`."""
    stems = sorted(path.stem for path in ADAPTERS.glob("[a-z]*.py"))
    return {"reference": "reference"} | {stem.replace("_", "-"): f"conformance.adapters.{stem}" for stem in stems}


def absolute(spec: str) -> str:
    """The same implementation, named so that it is found from any folder."""
    return str(Path(spec).resolve()) if _is_path(spec) else spec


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
    for name in (name for part in claimed for name in PARTS[part] if name != "functional_optim_map"):
        if not callable(getattr(module, name)):
            raise UsageError(f"its {name} is a {type(getattr(module, name)).__name__}, which cannot be called")
    return claimed


@cache
def loaded(spec: str, folder: str) -> sources.SourceTracker:
    """The first call must come before any check, since some register optimizers of their own."""
    preloading.require_success()
    before, module = preloading.other_modules(), load(spec, folder)
    public = [getattr(module, name, None) for names in PARTS.values() for name in names]
    table = getattr(module, "functional_optim_map", None)
    public += table.values() if isinstance(table, Mapping) else ()
    return sources.SourceTracker(module, [inspect.getmodule(item) for item in public if item is not None], before)


def identify(spec: str, folder: str) -> dict[str, Any]:
    """What a certificate records about an implementation, and the `sources` that a run must keep to."""
    if spec == "reference":
        _require_no_rival(folder)
    traces, module = loaded(spec, folder), load(spec, folder)
    parts, files = claimed_parts(module), traces.take_new()
    return {"path": module.__file__, "parts": parts, **sources.fingerprint(files), "sources": files}


def _require_no_rival(folder: str) -> None:
    """The bundled name wins, but not over what looks like the user's own implementation of that name."""
    wanted = "|".join(name for names in PARTS.values() for name in names)
    for spec in name_clashes.found("reference", [str(Path(folder).resolve())]):
        file = Path(spec.origin or "")
        if file.is_file() and re.search(rf"\b({wanted})\b|import \*", file.read_text(errors="replace")):
            raise UsageError(f"that is the name of torchcert's own. For yours, give its path, {file}")


def _is_path(spec: str) -> bool:
    return spec.endswith(".py") or "/" in spec


def _load_file(path: Path) -> ModuleType:
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file() or file.suffix != ".py":
        raise UsageError(f"{file} is not a Python file that exists")
    home = file.parent if file.name == "__init__.py" else file
    sys.path.insert(0, str(home.parent))
    # Its own name lets it be pickled and imported by its neighbours, but must not displace another module.
    name = home.stem.replace(".", "_")
    taken = name in sys.modules or ((found := importlib.util.find_spec(name)) and found.origin != str(file))
    spec = importlib.util.spec_from_file_location(f"_certified_{name}" if taken else name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
