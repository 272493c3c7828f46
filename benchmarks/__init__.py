"""Sets an implementation beside PyTorch's own and the plain baseline. Run it as `python -m benchmarks`."""
