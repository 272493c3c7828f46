"""The part `named_optimizer`: its cases, its judge and its clauses."""
