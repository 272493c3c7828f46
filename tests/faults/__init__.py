"""Planted faults, and the measurement of how many the suite catches."""
