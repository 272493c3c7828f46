"""The clauses of the part `replicate`."""

from . import composition, gradients, interface, synchronisation  # noqa: F401
