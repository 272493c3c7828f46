"""The report folder. Only files of our own are ever removed from it."""

import json
from pathlib import Path

from ..errors import UsageError
from ..implementation import CLAUSE_PREFIXES
from ..verdict import certificate
from . import html, junit

_FILES = (certificate.FILE, "junit.xml", "report.html")


def clear(folder: Path) -> None:
    """Remove what an earlier run wrote, so that it cannot pass for this run's."""
    scripts = [path for prefix in CLAUSE_PREFIXES for path in folder.glob(f"reproducers/{prefix}.*.py")]
    try:
        for path in (*(folder / name for name in _FILES), *scripts):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {folder} as the report folder: {error}") from None


def write(folder: Path, result: certificate.Certificate, scripts: dict[str, str]) -> None:
    """The certificate comes last, so that all it refers to exists."""
    files = {f"reproducers/{name}": text for name, text in scripts.items()}
    files |= {"junit.xml": junit.render(result), "report.html": html.render(result, files)}
    files[certificate.FILE] = json.dumps(result, indent=1) + "\n"
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            unfinished = folder / f"{name}.part"
            unfinished.write_text(text, encoding="utf-8")
            unfinished.replace(folder / name)
    except OSError as error:
        raise UsageError(f"cannot use {folder} as the report folder: {error}") from None
