"""Finds an implementation, and keeps track of which code ran."""
