"""Turns an exception of the code under test into a `Failure`, while its traceback is still at hand."""

import re
import sys
import sysconfig
import traceback
from pathlib import Path
from traceback import FrameSummary

import torch

from conformance import causes
from conformance.causes import Cause
from conformance.errors import Failure, Mismatch, is_settled

_MOST_CHARACTERS = 4000
_MOST_FRAMES = 5  # the names of causes depend on it
_SUITE = Path(__file__).parent.parent
_TORCH = Path(torch.__file__).parent
_PYTHON = Path(sysconfig.get_path("stdlib"))
# Python's own words for a public attribute or a keyword that is not there.
_MISSING = {
    AttributeError: re.compile(r"(?!'(?:NoneType|Tensor|[a-z]+)').* has no attribute '([a-z]\w*)'"),
    TypeError: re.compile(r".* unexpected keyword argument '(\w+)'"),
}


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Mismatch):
        message = _shortened(str(error))
        return Failure(
            "mismatch", message, error.cause, errors=error.errors, moment=error.moment, settled=is_settled(error)
        )
    frames = _innermost_frames(error)
    origin = _origin(frames)
    lines = traceback.format_exception_only(error)
    message = lines[0]
    place = []
    if isinstance(error, SyntaxError):  # it shows its place first, and its message last
        *place, message = lines
    stack = [f"{frame.filename}:{frame.lineno} in {frame.name}\n  {frame.line}\n" for frame in frames]
    return Failure(
        "error",
        _shortened(message.strip()),
        _cause(error, message.strip().partition(": ")[2], origin),
        details="".join([*stack, *place]).rstrip()[-_MOST_CHARACTERS:],
        origin=f"{origin.filename}:{origin.lineno}" if origin else "",
        settled=is_settled(error),
    )


def _innermost_frames(error: BaseException) -> list[FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the one that caught it
    return [frame for frame in frames if not frame.filename.startswith(("<frozen", "<transcript"))][-_MOST_FRAMES:]


def _origin(frames: list[FrameSummary]) -> FrameSummary | None:
    """The implementation's innermost call. What torch calls below it varies with the case, as the algorithm does."""
    in_torch_distributed = None
    for frame in reversed(frames):
        file = Path(frame.filename)
        if frame.name.startswith("<") or _is_suite(file) or _is_python(file):
            continue
        if not file.is_relative_to(_TORCH):
            return frame
        if in_torch_distributed is None and file.is_relative_to(_TORCH / "distributed"):
            in_torch_distributed = frame
    return in_torch_distributed


def _is_suite(file: Path) -> bool:
    return file.is_relative_to(_SUITE) and not file.is_relative_to(_SUITE / "adapters")


def _is_python(file: Path) -> bool:
    return (
        file.is_relative_to(_PYTHON)
        and file.relative_to(_PYTHON).parts[0].removesuffix(".py") in sys.stdlib_module_names
    )


def _cause(error: BaseException, text: str, origin: FrameSummary | None) -> Cause:
    kind = type(error).__name__
    if type(error) in _MISSING and (origin is None or origin.name == "__getattr__"):
        missing = _MISSING[type(error)].match(text)
        if missing:
            return Cause(f"{kind}: no {missing[1]}", causes.NOT_OFFERED)
    harm = causes.RAISES
    if isinstance(error, NotImplementedError):
        harm = causes.NOT_OFFERED
    if origin is None:
        return Cause(kind, harm)
    words = _fixed_words(text, origin.line or "")
    if words:
        return Cause(f"{kind} in {origin.name}: {words}", harm)
    return Cause(f"{kind} in {origin.name}", harm)


def _fixed_words(text: str, source_line: str) -> str:
    """The start of the message, as far as it stands in the source line and so is the same for every case."""
    literals = re.findall(r"""["']([^"'{%\\\d]+)""", source_line)
    start = max(filter(text.lstrip("'\"").startswith, literals), key=len, default="")
    return " ".join(start.split()[:8]).rstrip(":,.([= ")


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:_MOST_CHARACTERS]} ..."
