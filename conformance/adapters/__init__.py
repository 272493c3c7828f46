"""Bundled implementations. Each module here is one: `torch_dcp.py` is `--impl torch-dcp`."""
