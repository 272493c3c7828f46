"""Importing this registers the clauses."""

from . import contract, registry, stepping  # noqa: F401
