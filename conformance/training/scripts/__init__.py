"""The driver for a training script, which runs unedited."""
