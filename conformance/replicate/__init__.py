"""The clauses of the part `replicate`."""
