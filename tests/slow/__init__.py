"""Proofs that take too long for the test command. Each has a tox environment."""
