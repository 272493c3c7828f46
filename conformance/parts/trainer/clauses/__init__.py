"""Importing this registers the clauses. Their order, simplest first, decides which one is blamed for a failure."""

from . import (
    core,  # noqa: F401
    strict,  # noqa: F401
)
