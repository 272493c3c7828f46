"""Importing this registers the clauses."""

from . import composition, gradients, interface, synchronisation  # noqa: F401
