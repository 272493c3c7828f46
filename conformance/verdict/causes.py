"""What a failure is called, and what harm it does. Both come from its text, so a stored certificate has them too.

Known-failure files hold these names, which makes them a stored format. A name has nothing in it that depends on the
case: no number, no path and no name of a parameter.
"""

import re
from typing import NamedTuple

from ..errors import Failure

HARMS = ("wrong-numbers", "lost-state", "raises", "not-offered")
WRONG_NUMBERS, LOST_STATE, RAISES, NOT_OFFERED = HARMS
WRONG_VALUE = "wrong value"
OTHER_LAYOUT = "its checkpoints have another layout than 'state' and 'param_groups' by name"

_FRAME = re.compile(r"^(.+):(\d+) in (\S+)\n  (.*)$", re.MULTILINE)
_SUITE = re.compile(r"/conformance/((named|functional|replicate|trainer|training|compare|runner|ranks)/|\w+\.py$)")
_STANDARD = re.compile(r"/lib/python[\d.]+t?/(?!site-packages|dist-packages)")
_LACKING = re.compile(
    r"AttributeError: (?!'(?:NoneType|Tensor|[a-z]+)').* has no attribute '([a-z]\w*)'"
    r"|TypeError: .* unexpected keyword argument '(\w+)'"
)
_ACCIDENT = re.compile(
    r" raised (\w+) \(.*\), and a refusal is a |^(?:at a checkpoint .*?, )?load raised on rank", re.DOTALL
)
_ACCEPTED = re.compile(r" was accepted(, and must be refused| without a warning)")
# Any mismatch that is not listed here counts as a wrong value, so that a new one is never made light of.
_INTERFACE = re.compile(
    r"^(it is no |it returned another |it built a |it changed the class |functional_optim_map|module\[|two calls gave "
    r"|of two classes with one name|bucket_cap_mb had no effect)| gave another class| not written in place"
)
_LOADING = re.compile(r"\b(load|resum|checkpoint|sav(e|ing)|state_dict\(\)\[)")
_ABOUT_LOADING = ("named.load.", "named.shards.")


class Frame(NamedTuple):
    file: str
    number: str
    function: str
    line: str


def name(failure: Failure) -> str:
    if failure.kind != "mismatch":
        return _error_name(failure) if failure.kind == "error" else failure.kind
    if accident := _ACCIDENT.search(failure.message):
        return f"refusal by {accident[1] or 'some ranks'}"
    if OTHER_LAYOUT in failure.message:
        return "other checkpoint layout"
    if _ACCEPTED.search(failure.message):
        return "accepted"
    return "other interface" if _INTERFACE.search(failure.message) else WRONG_VALUE


def harm(failure: Failure, clause_id: str) -> str:
    if failure.kind != "mismatch":
        lacks = _error_type(failure) == "NotImplementedError" or _lacking(failure)
        return NOT_OFFERED if failure.kind == "error" and lacks else RAISES
    cause = name(failure)
    if cause == WRONG_VALUE:
        return LOST_STATE if _LOADING.search(failure.message) else WRONG_NUMBERS
    if cause == "accepted":
        return LOST_STATE if clause_id.startswith(_ABOUT_LOADING) else NOT_OFFERED
    return RAISES if cause.startswith("refusal") else NOT_OFFERED


def gravity(failure: Failure, clause_id: str) -> tuple[bool, int, bool]:
    """Sorts the gravest first: what is silent before what is loud, and a hang or a crash before an exception."""
    loud = failure.kind != "mismatch" or name(failure).startswith("refusal")
    return loud, HARMS.index(harm(failure, clause_id)), failure.kind not in ("hang", "crash")


def origin(failure: Failure) -> Frame | None:
    """The implementation's innermost call. What torch calls below it varies with the case, as the algorithm does."""
    frames = [frame for frame in _frames(failure) if not _SUITE.search(frame.file) and frame.function[0] != "<"]
    own = [frame for frame in frames if "/torch/" not in frame.file and not _STANDARD.search(frame.file)]
    return next(reversed(own or [frame for frame in frames if "/torch/distributed/" in frame.file]), None)


def _frames(failure: Failure) -> list[Frame]:
    return [Frame(*found) for found in _FRAME.findall(failure.details)]


def _error_name(failure: Failure) -> str:
    if lacking := _lacking(failure):
        return f"{_error_type(failure)}: no {lacking}"
    if (frame := origin(failure)) is None:
        return _error_type(failure)
    return f"{_error_type(failure)} in {frame.function}: {_fixed_words(failure, frame)}".removesuffix(": ")


def _error_type(failure: Failure) -> str:
    """Without its module, whose name depends on how the implementation was loaded."""
    return re.split(r"[:\s]", failure.message, maxsplit=1)[0].rpartition(".")[2]


def _fixed_words(failure: Failure, frame: Frame) -> str:
    """The start of the message, as far as it stands in the source line and so is the same for every case."""
    text = failure.message.partition(": ")[2].lstrip("'\"")
    literals = re.findall(r"""["']([^"'{%\\\d]+)""", frame.line)
    start = max(filter(text.startswith, literals), key=len, default="")
    return " ".join(start.split()[:8]).rstrip(":,.([= ")


def _lacking(failure: Failure) -> str:
    """The public attribute or the keyword that the implementation was asked for in vain."""
    found, frame = _LACKING.match(failure.message), origin(failure)
    return found[1] or found[2] if found and (frame is None or frame.function == "__getattr__") else ""
