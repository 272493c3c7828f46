"""Importing this registers the clauses. They are listed from the plainest to the strictest, which decides the blame."""

from . import (
    core,  # noqa: F401
    strict,  # noqa: F401
)
