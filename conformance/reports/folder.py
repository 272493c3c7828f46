"""The report folder. One run uses it at a time, and removes or replaces only what a run wrote."""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from markupsafe import escape

from ..errors import UsageError
from ..verdict import certificate
from . import html, junit

_PAGE = "report.html"
# What every release has written into each file.
_SIGNS = {
    certificate.FILE: r'\{\s*"format": ?\d+,\s*"verdict":.*"versions": ?\{\s*"torchcert":',
    "junit.xml": r'<\?xml [^>]*>\n<testsuites>\n  <testsuite name="torchcert [^"]*" tests="\d+" failures="\d+" errors=',
    _PAGE: r"<!doctype html>\n.*<dt>SHA-256</dt>.*<dt>Versions</dt><dd>torchcert ",
}
_held: dict[Path, int] = {}


@contextlib.contextmanager
def taken(folder: Path) -> Iterator[None]:
    """Lock the folder, and remove what an earlier run wrote, so that it cannot pass for this run's."""
    if (key := Path(os.path.realpath(folder))) in _held:  # the gate holds it around the run
        yield
        return
    try:
        created = [path for path in (key, *key.parents) if not path.exists()]
        key.mkdir(parents=True, exist_ok=True)
        _held[key] = os.open(key, os.O_RDONLY)
    except OSError as error:
        raise unusable(folder, error) from None
    try:
        _lock(folder, _held[key])
        try:
            clear(folder)
            yield
        finally:
            with contextlib.suppress(OSError):  # only if they are still empty
                for path in created:
                    path.rmdir()
    finally:
        os.close(_held.pop(key))


def _lock(folder: Path, descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise unusable(folder, "another run is using it: wait for that, or pass another --report") from None
    except OSError:
        pass  # some network file systems cannot lock a folder


def _disown() -> None:
    """A job that outlives a killed run for a moment must not keep the next one out."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_disown)


def unusable(folder: Path, cause: object) -> UsageError:
    return UsageError(f"cannot use {folder} as the report folder: {cause}")


def clear(folder: Path) -> None:
    """The page holds the text of each reproducer, so one that a user has edited or copied stays."""
    try:
        ours = [folder / name for name in _SIGNS if is_ours(folder / name)]
        page = _text(folder / _PAGE) if folder / _PAGE in ours else ""
        for script in folder.glob("reproducers/*.py"):
            if f"<summary>reproducers/{escape(script.name)}</summary><pre>{escape(_text(script))}</pre>" in page:
                ours.append(script)
        for path in ours:
            path.unlink()
    except OSError as error:
        raise unusable(folder, error) from None


def require_free(folder: Path) -> None:
    for path in (folder / name for name in _SIGNS):
        if os.path.lexists(path) and not is_ours(path):
            raise FileExistsError(f"{path} was not written by torchcert: move it, or pass another --report")


def reproducer_name(folder: Path, clause_id: str) -> str:
    """Beside a user's edited one, if there is one."""
    names = (f"reproducers/{clause_id}{f'.{number}' if number > 1 else ''}.py" for number in count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def write(folder: Path, result: certificate.Certificate, scripts: dict[str, str]) -> None:
    """All files or, with an `OSError`, none. The certificate comes last, so that all it refers to exists."""
    files = scripts | {"junit.xml": junit.render(result), _PAGE: html.render(result, scripts)}
    files[certificate.FILE] = json.dumps(result, indent=1) + "\n"
    drafts = {name: folder / f"{name}.{uuid.uuid4().hex}.part" for name in files}
    require_free(folder)
    try:
        for name, draft in drafts.items():
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(files[name], encoding="utf-8")
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def is_ours(path: Path) -> bool:
    return bool(re.match(_SIGNS[path.name], _text(path), re.DOTALL))


def _text(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.is_file() and not path.is_symlink() else ""
