"""Importing this registers the clauses."""

from . import construction, distributed, loading, protocol, refusals, shards  # noqa: F401
