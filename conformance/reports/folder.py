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

from conformance.errors import UsageError
from conformance.verdict import certificate

from . import html, junit

_PAGE = "report.html"
_JUNIT = "junit.xml"
# What every release has written into each file.
_SIGNS = {
    certificate.FILE: r'\{\s*"format": ?\d+,\s*"verdict":.*"versions": ?\{\s*"torchcert":',
    _JUNIT: r'<\?xml [^>]*>\n<testsuites>\n  <testsuite name="torchcert [^"]*" tests="\d+" failures="\d+" errors=',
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
        names = {*_SIGNS, *_written(folder).values()}
        ours = [folder / name for name in names if is_ours(folder / name)]
        page = "".join(_text(path) for path in ours if path.suffix == ".html")
        for script in folder.glob("reproducers/*.py"):
            if f"<summary>reproducers/{escape(script.name)}</summary><pre>{escape(_text(script))}</pre>" in page:
                ours.append(script)
        for path in ours:
            path.unlink()
    except OSError as error:
        raise unusable(folder, error) from None


def _report_names(folder: Path) -> dict[str, str]:
    """For each usual name, the one to write: beside a user's file, if there is one."""
    written = _written(folder)
    return {
        name: own if is_ours(folder / (own := written.get(name, name))) else free_name(folder, name)
        for name in (_PAGE, _JUNIT)
    }


def _written(folder: Path) -> dict[str, str]:
    """The names that the certificate there gives. Any other `report.2.html` is a copy that the user keeps."""
    try:
        names = certificate.read(folder)["reports"] if is_ours(folder / certificate.FILE) else {}
        return {usual: name for usual, name in names.items() if usual in _SIGNS and _usual(name) == usual}
    except (UsageError, KeyError, AttributeError, TypeError):
        return {}


def _usual(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name, count=1)


def free_name(folder: Path, name: str) -> str:
    """Beside a file of the user's, such as an edited reproducer, if there is one."""
    stem, suffix = os.path.splitext(name)
    names = (f"{stem}.{number}{suffix}" if number > 1 else name for number in count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def write(folder: Path, result: certificate.Certificate, scripts: dict[str, str]) -> certificate.Certificate:
    """All files or, with an `OSError`, none. Returns the certificate as written, with the names of its reports."""
    if os.path.lexists(path := folder / certificate.FILE) and not is_ours(path):
        raise FileExistsError(f"{path} was not written by torchcert: move it, or pass another --report")
    names = _report_names(folder)
    result = result | {"reports": names}
    files = scripts | {names[_JUNIT]: junit.render(result), names[_PAGE]: html.render(result, scripts)}
    files[certificate.FILE] = json.dumps(result, indent=1) + "\n"  # last, so that all it refers to exists
    drafts = {name: folder / f"{name}.{uuid.uuid4().hex}.part" for name in files}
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
    return result


def is_ours(path: Path) -> bool:
    return bool(re.match(_SIGNS[_usual(path.name)], _text(path), re.DOTALL))


def _text(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.is_file() and not path.is_symlink() else ""
