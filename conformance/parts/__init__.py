"""The four parts that can be certified, and the catalogue of their clauses."""
