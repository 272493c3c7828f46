"""The clauses of the part `functional`."""
