"""The part `trainer`: its cases, its judge and its clauses."""
