"""The clauses of the part `named_optimizer`."""

from . import core, distributed, fsdp, shards, strict

__all__ = ["core", "distributed", "fsdp", "shards", "strict"]
