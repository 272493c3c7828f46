"""The clauses of the part `functional`."""

from . import contract, registry, stepping  # noqa: F401
