"""The clauses of the part `functional`."""

from . import core, in_ddp, registry, strict

__all__ = ["core", "in_ddp", "registry", "strict"]
