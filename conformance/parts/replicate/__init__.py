"""The part `replicate`: its cases, its judge and its clauses."""
