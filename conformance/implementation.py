"""Finds, loads and identifies an implementation. Loading runs its code, so a run does that only in workers."""

import builtins
import hashlib
import importlib
import importlib.util
import inspect
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError

PARTS = {
    "named_optimizer": ("NamedOptimizer",),
    "functional": ("functional_optim_map", "register_functional_optim", "as_functional_optim"),
    "replicate": ("replicate",),
}
CLAUSE_PREFIXES = {"named": "named_optimizer", "functional": "functional", "replicate": "replicate"}
OWN_PACKAGES = ("reference", "conformance", "properties", "torchcert")
ROOT = Path(__file__).resolve().parent.parent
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
    if spec in bundled():
        return importlib.import_module(bundled()[spec])
    if _is_path(spec):
        return _load_file(Path(spec).resolve())
    _search_in(Path(folder).resolve())
    if spec.partition(".")[0] in _shadowed(Path(folder).resolve()):
        raise _clash(spec.partition(".")[0], Path(folder).resolve())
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


def identify(spec: str, folder: str) -> dict[str, Any]:
    """What a certificate records about an implementation."""
    module = load(spec, folder)
    parts = claimed_parts(module)
    digest = hashlib.sha256()
    files = _source_files(module, parts)
    for content in sorted(path.read_bytes() for path in files):
        digest.update(hashlib.sha256(content).digest())
    return {"path": module.__file__, "parts": parts, "sha256": digest.hexdigest(), "source_files": len(files)}


def _source_files(module: ModuleType, parts: list[str]) -> set[Path]:
    """The module, whatever defines its public names, and all that was loaded from beside or beneath it."""
    public = [getattr(module, name) for part in parts for name in PARTS[part]]
    if "functional" in parts:
        public += module.functional_optim_map.values()
    modules = [module, *(inspect.getmodule(item) for item in public)]
    own = module.__name__.startswith("conformance.")
    home = Path(module.__file__).parent if module.__file__ and not own else None
    for name, other in list(sys.modules.items()):
        file = getattr(other, "__dict__", {}).get("__file__")
        if not (home and file):
            continue
        top = name.partition(".")[0]
        beside = Path(file).is_relative_to(home / top) or Path(file) == home / f"{top}.py"
        installed = "site-packages" in home.parts
        if top == module.__name__.partition(".")[0] or (beside and not installed and top not in OWN_PACKAGES):
            modules.append(other)
    files = (Path(file) for item in modules if (file := getattr(item, "__file__", None)))
    return {file for file in files if file.is_file()}


def _is_path(spec: str) -> bool:
    return spec.endswith(".py") or "/" in spec


def _load_file(path: Path) -> ModuleType:
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file() or file.suffix != ".py":
        raise UsageError(f"{file} is not a Python file that exists")
    home = file.parent if file.name == "__init__.py" else file
    _search_in(home.parent)
    # Its own name lets it be pickled and imported by its neighbours, but must not displace another module.
    name = home.stem.replace(".", "_")
    taken = name in sys.modules or ((found := importlib.util.find_spec(name)) and found.origin != str(file))
    spec = importlib.util.spec_from_file_location(f"_certified_{name}" if taken else name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _shadowed(folder: Path) -> set[str]:
    found = {name: PathFinder.find_spec(name, [str(folder)]) for name in OWN_PACKAGES}
    return set() if folder == ROOT else {name for name, spec in found.items() if spec and spec.origin}


def _clash(name: str, folder: Path) -> UsageError:
    return UsageError(f"{name!r} in {folder} has the name of one of torchcert's packages: rename it or nest it")


def _search_in(folder: Path) -> None:
    """Make the implementation's neighbours importable.

    If one of them is called `reference`, importing it would give ours, and we would certify the wrong code.
    """
    sys.path.insert(0, str(folder))
    if not (shadowed := _shadowed(folder)):
        return
    sys.path.insert(0, str(ROOT))
    for name in shadowed:
        importlib.import_module(name)
    sys.path.pop(0)
    plain_import = builtins.__import__

    def guarded(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        top = name.partition(".")[0]
        if level == 0 and top in shadowed and globals and globals["__name__"].partition(".")[0] not in OWN_PACKAGES:
            raise _clash(top, folder)
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = guarded
