"""All that is worth running on an accelerator, real or simulated. See docs/gpu.md."""
