"""Generated cases for the clauses."""
