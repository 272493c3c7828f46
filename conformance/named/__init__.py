"""The clauses of the part `named`."""
