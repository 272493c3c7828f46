"""The clauses of the part `named_optimizer`."""

from . import construction, distributed, loading, protocol, refusals, shards  # noqa: F401
