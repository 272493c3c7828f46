"""A simulated accelerator, `sim`, for device code without a GPU. See docs/contributing/simulated-device.md."""
