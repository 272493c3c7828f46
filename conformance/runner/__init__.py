"""Runs clauses on an implementation: choosing, jobs, shrinking and timeouts."""
