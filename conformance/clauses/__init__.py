"""What a clause and a case are. The clauses themselves are in `parts/`."""
