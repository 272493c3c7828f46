"""The part `functional`: its cases, its judge and its clauses."""
