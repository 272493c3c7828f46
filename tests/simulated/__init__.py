"""A simulated accelerator, `sim`, on which the suite's device code runs without a GPU. See docs/gpu.md."""
