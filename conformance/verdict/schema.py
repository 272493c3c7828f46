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
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


def first_violation(value: Any, schema: Any = CERTIFICATE, path: str = "") -> str:
    """Describe the first place where `value` does not match `schema`. Empty if it matches."""
    expected_type: Any = schema
    if not isinstance(schema, type):
        expected_type = type(schema)
    if type(value) is not expected_type:
        found = "null" if value is None else reprlib.repr(value)
        return f"{path} must be {_TYPE_NAMES[expected_type]}, not {found}"

    if isinstance(schema, list):
        for index, item in enumerate(value):
            violation = first_violation(item, schema[0], f"{path}[{index}]")
            if violation:
                return violation
    elif isinstance(schema, dict):
        for key, inner_schema in schema.items():
            name = key.removesuffix("?")
            inner_path = f"{path}.{name}".removeprefix(".")
            if name in value:
                violation = first_violation(value[name], inner_schema, inner_path)
                if violation:
                    return violation
            elif not key.endswith("?"):
                return f"it lacks {inner_path}"
    return ""
