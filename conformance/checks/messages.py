"""The checks quote the user's code, whose text must not steer a terminal."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from conformance.errors import CannotRun, UsageError
from conformance.text import printable


@contextmanager
def printable_errors() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except (AssertionError, CannotRun, UsageError) as error:
        error.args = (printable(str(error)),)
        raise


def warn(text: str) -> None:
    """At the line that called the check which calls this."""
    warnings.warn(printable(text), stacklevel=3)
