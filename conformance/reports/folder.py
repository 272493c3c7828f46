"""The report folder. One run uses it at a time, and removes or replaces only what a run wrote."""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from markupsafe import escape

from conformance.errors import UsageError
from conformance.verdict import certificate

from . import html, junit
from .script import junit as script_junit
from .script import page as script_page
from .script import report as script_report

_PAGE = "report.html"
_JUNIT = "junit.xml"
# For each file, a pattern that matches what every release has written there, and not a user's file of that name.
_SIGNATURES = {
    certificate.FILE: r'\{\s*"format": ?\d+,\s*"verdict":.*"versions": ?\{\s*"torchcert":',
    _JUNIT: r'<\?xml [^>]*>\n<testsuites>\n  <testsuite name="torchcert [^"]*" tests="\d+" failures="\d+" errors=',
    _PAGE: (
        r"<!doctype html>\n(.*<dt>SHA-256</dt>.*<dt>Versions</dt><dd>torchcert "
        r'|<html lang="en">\n<head>\n<meta name="generator" content="torchcert run">)'
    ),
    script_report.FILE: r'\{\s*"format": ?\d+,\s*"kind": ?"torchcert run",',
}
_OUTPUT_NAME = r"runs(\.\d+)?/\d+(\.\d+)?\.txt"  # of one run of a script
_OUTPUT_SIGNATURE = r"torchcert run \d+: .*\ncommand: "
_held: dict[Path, int] = {}  # the folders that this process has locked, with their descriptors


@contextlib.contextmanager
def taken(folder: Path) -> Iterator[None]:
    """Lock the folder, and remove what an earlier run wrote, so that it cannot pass for this run's."""
    key = Path(os.path.realpath(folder))
    if key in _held:  # ci/gate.py holds it around the run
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
    """In a forked job: release the lock, or a job that outlives a killed run for a moment would block the next run."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_disown)


def unusable(folder: Path, cause: object) -> UsageError:
    return UsageError(f"cannot use {folder} as the report folder: {cause}")


def clear(folder: Path) -> None:
    """Remove the files that a run wrote. A reproducer goes only if the HTML page has its exact text, so edits stay."""
    try:
        ours = []
        page = ""
        for name in {*_SIGNATURES, *_written(folder).values()}:
            if is_ours(folder / name):
                ours.append(folder / name)
                if name.endswith(".html"):
                    page += _text(folder / name)
        for script in folder.glob("reproducers/*.py"):
            if f"<summary>reproducers/{escape(script.name)}</summary><pre>{escape(_text(script))}</pre>" in page:
                ours.append(script)
        outputs = _outputs(folder)
        for path in ours + outputs:
            path.unlink()
        for parent in {path.parent for path in outputs}:
            with contextlib.suppress(OSError):  # only if it is empty
                parent.rmdir()
    except OSError as error:
        raise unusable(folder, error) from None


def _outputs(folder: Path) -> list[Path]:
    """The files of a script's runs: those with a usual name, and those that the report there names."""
    names = set()
    for path in folder.glob("runs/*.txt"):
        if path.stem.isdecimal():
            names.add(f"runs/{path.name}")
    with contextlib.suppress(KeyError, TypeError):
        for run in read_for_script(folder).get("runs", []):
            names.add(str(run["file"]))
    outputs = []
    for name in names:
        path = folder / name
        if (
            re.fullmatch(_OUTPUT_NAME, name)
            and not path.parent.is_symlink()
            and re.match(_OUTPUT_SIGNATURE, _text(path))
        ):
            outputs.append(path)
    return outputs


def read_for_script(folder: Path) -> script_report.Report:
    """The `report.json` there. It is empty if there is none that torchcert wrote."""
    path = folder / script_report.FILE
    if not is_ours(path):
        return {}
    try:
        return json.loads(_text(path))
    except ValueError:
        return {}


def _report_names(folder: Path) -> dict[str, str]:
    """For each usual name, the one to write. It is a numbered one if a user's file has the usual name."""
    written = _written(folder)
    names = {}
    for usual in (_PAGE, _JUNIT):
        name = written.get(usual, usual)
        if not is_ours(folder / name):
            name = free_name(folder, usual)
        names[usual] = name
    return names


def _written(folder: Path) -> dict[str, str]:
    """The names that the JSON there gives. Any other `report.2.html` is a copy that the user keeps."""
    try:
        if is_ours(folder / certificate.FILE):
            names = certificate.read(folder)["reports"]
        else:
            names = read_for_script(folder)["reports"]
        return {usual: name for usual, name in names.items() if usual in _SIGNATURES and _usual(name) == usual}
    except (UsageError, KeyError, AttributeError, TypeError):
        return {}


def _usual(name: str) -> str:
    """`report.html` for `report.2.html`."""
    return re.sub(r"\.\d+\.", ".", name, count=1)


def free_name(folder: Path, name: str) -> str:
    """`name`, or `stem.2.suffix` and so on if it is taken, for example by a reproducer that the user has edited."""
    stem, suffix = os.path.splitext(name)
    number = 1
    while os.path.lexists(folder / name):
        number += 1
        name = f"{stem}.{number}{suffix}"
    return name


def write(folder: Path, result: certificate.Certificate, scripts: dict[str, str]) -> certificate.Certificate:
    """All files or, with an `OSError`, none. Returns the certificate as written, with the names of its reports."""
    _require_replaceable(folder / certificate.FILE)
    names = _report_names(folder)
    result = result | {"reports": names}
    files = scripts | {names[_JUNIT]: junit.render(result), names[_PAGE]: html.render(result, scripts)}
    files[certificate.FILE] = json.dumps(result, indent=1) + "\n"  # last, so that all it refers to exists
    _write_all(folder, files)
    return result


def write_for_script(folder: Path, report: script_report.Report, outputs: list[str]) -> Path:
    """The same for `torchcert run`, with one of `outputs` for each of the report's runs. Returns the page's path."""
    _require_replaceable(folder / script_report.FILE)
    parent = "runs"
    if (folder / parent).is_symlink() or not (folder / parent).is_dir():
        parent = free_name(folder, parent)
    files, runs = {}, []
    for run, output in zip(report["runs"], outputs, strict=True):
        name = free_name(folder, f"{parent}/{Path(run['file']).name}")
        files[name] = output
        runs.append(run | {"file": name})
    names = _report_names(folder)
    report = report | {"runs": runs, "reports": names}
    files[names[_JUNIT]] = script_junit.render(report)
    files[names[_PAGE]] = script_page.render(report)
    files[script_report.FILE] = json.dumps(report, indent=1) + "\n"
    _write_all(folder, files)
    return folder / names[_PAGE]


def require_usable(folder: Path, name: str) -> None:
    """Before a long check, whose report could then not be written under `name`."""
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise unusable(folder, "it is not a folder that can be written to")
    try:
        _require_replaceable(folder / name)
    except OSError as error:
        raise unusable(folder, error) from None


def _require_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not is_ours(path):
        raise FileExistsError(f"{path} was not written by torchcert: move it, or pass another --report")


def _write_all(folder: Path, files: dict[str, str]) -> None:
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


def is_ours(path: Path) -> bool:
    return bool(re.match(_SIGNATURES[_usual(path.name)], _text(path), re.DOTALL))


def _text(path: Path) -> str:
    if not path.is_file() or path.is_symlink():
        return ""
    return path.read_text("utf-8", errors="replace")
