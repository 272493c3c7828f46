"""What a stored certificate must hold, for the commands that read one."""

import reprlib
from typing import Any

# A key that ends in "?" may be absent. Further keys are allowed, because later releases add them.
_FAILURE = {"kind": str, "message": str, "cause?": str}
_CLAUSE = {
    "id": str,
    "status": str,
    "cases": int,
    "known_failure?": str,
    "known_failure_category?": str,
    "known_failure_documented?": str,
    "known_failure_upstream?": str,
    "failure?": _FAILURE,
    "further_failures?": [_FAILURE],
}
CERTIFICATE = {
    "verdict": str,
    "clauses": [_CLAUSE],
    "implementation?": {},
    "versions?": {},
    "distributions?": {},
    "hardware?": {},
}
_WORDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


def flaw(value: Any, shape: Any = CERTIFICATE, where: str = "") -> str:
    """The first way in which `value` departs from `shape`, or nothing."""
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if type(value) is not kind:
        return f"{where} must be {_WORDS[kind]}, not {'null' if value is None else reprlib.repr(value)}"
    if isinstance(shape, list):
        return next(filter(None, (flaw(item, shape[0], f"{where}[{at}]") for at, item in enumerate(value))), "")
    for key, inner in shape.items() if isinstance(shape, dict) else ():
        name = key.removesuffix("?")
        place = f"{where}.{name}".removeprefix(".")
        if name not in value and name == key:
            return f"it lacks {place}"
        if name in value and (found := flaw(value[name], inner, place)):
            return found
    return ""
