"""The limits on what a user may ask for. A value beyond them is refused before any process starts."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from conformance.errors import UsageError

MOST_RANKS = 16  # on one machine; each is a process with its own torch
MOST_JOBS = 64
MOST_SECONDS = 1_000_000


def require_timeout(name: str, value: object) -> None:
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not (number and 0 < value < MOST_SECONDS):  # type: ignore[operator]
        raise UsageError(f"{name} must be a number of seconds above 0 and below a million, not {value!r}")


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"from {least} to {most}"
        if most == math.inf:
            bounds = f"of at least {least}"
        raise UsageError(f"{name} must be a whole number {bounds}, not {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{name} must be a string that is not empty, not {value!r}")
