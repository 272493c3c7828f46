"""The clauses of the part `replicate`."""

from . import core, strict

__all__ = ["core", "strict"]
