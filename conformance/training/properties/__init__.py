"""One file for each property. Each asks a driver for runs, compares their records, and adds to a result."""
