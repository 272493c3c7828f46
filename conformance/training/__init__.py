"""Judges training runs: a driver makes them, and each property is a function of their records."""
