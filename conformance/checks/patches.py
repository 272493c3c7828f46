"""Carries to workers what a caller has changed in its own modules since importing them, as `monkeypatch.setattr` does.

A worker imports those modules anew, and would otherwise check other code than the caller sees. Only what the source
defines as a literal or a function can be told to have changed. The rest may rightly differ in a worker, as a rank that
is read from the environment does.
"""

import ast
import inspect
import os
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..implementation import OWN_PACKAGES
from ..ranks import fork_server, sending

Patch = tuple[tuple[str, ...], bytes]  # a module's name and a path of attributes; the value, pickled


def own_modules() -> list[str]:
    """In a worker, the modules imported so far that are the user's: not Python's, not installed, and not ours."""
    names = list(sys.modules)[fork_server.preloaded :]
    files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names}
    python = os.path.dirname(os.__file__)
    return [
        name
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] not in OWN_PACKAGES
        if not file.startswith(python) and "-packages/" not in file
    ]


def find(names: Iterable[str]) -> list[Patch]:
    found: list[Patch] = []
    for path, value in (change for name in names for change in _changes_of_module(name)):
        try:
            found.append((path, sending.pickled(value)))
        except UsageError:
            name = ".".join(path)
            warnings.warn(f"{name} was changed and cannot be pickled, so the check uses its first value", stacklevel=2)
    return found


def apply(patches: list[Patch]) -> None:
    for (module, *owners, name), value in patches:
        setattr(reduce(getattr, owners, sys.modules[module]), name, pickle.loads(value))


def _changes_of_module(name: str) -> list[tuple[tuple[str, ...], Any]]:
    try:
        file = str(sys.modules[name].__file__)
        tree = ast.parse(Path(file).read_bytes())
    except (KeyError, OSError, SyntaxError):  # not imported here, or edited since
        return []
    # A private variable that the module itself rebinds is about this process, as a flag for "already set up" is.
    own = {one for node in ast.walk(tree) if isinstance(node, ast.Global) for one in node.names if one[0] == "_"}
    return [change for change in _changes(tree.body, sys.modules[name], (name,), file) if change[0][1] not in own]


def _changes(
    body: list[ast.stmt], owner: Any, path: tuple[str, ...], file: str
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, node in _definitions(body).items():
        if name not in vars(owner):
            continue
        value = vars(owner)[name]
        if isinstance(node, ast.ClassDef) and isinstance(value, type) and value.__name__ == name:
            yield from _changes(node.body, value, (*path, name), file)
        elif _differs(node, value, file):
            yield (*path, name), value


def _definitions(body: list[ast.stmt]) -> dict[str, ast.AST]:
    """Without names that the body binds more than once, or under a condition."""
    bindings: dict[str, list[ast.AST | None]] = {}
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            bindings.setdefault(statement.name, []).append(statement)
            continue
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        plain = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bindings.setdefault(node.id, []).append(plain if node in targets else None)
    return {name: nodes[0] for name, nodes in bindings.items() if len(nodes) == 1 and nodes[0] is not None}


def _differs(node: ast.AST, value: Any, file: str) -> bool:
    if isinstance(node, ast.ClassDef):
        return not node.decorator_list
    if isinstance(node, ast.FunctionDef):
        code = getattr(inspect.unwrap(value), "__code__", None) if callable(value) else None
        if code is None:  # a decorator may have made anything of it
            return not node.decorator_list
        return (code.co_filename, code.co_name) != (file, node.name)
    try:
        literal = ast.literal_eval(node)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return False
    # An empty container is there to be filled, as a cache or a registry is. The worker fills its own.
    return literal not in ({}, [], set()) and repr(value) != repr(literal)
