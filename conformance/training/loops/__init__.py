"""The driver for a trainer object, which has the methods `step`, `weights`, `save` and `load`."""
