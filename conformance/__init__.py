"""The clauses, and what runs them. Importing this package alone is cheap: it does not import torch."""

__version__ = "0.1.0"
