"""The part ``trainer`` without DDP, FSDP, autocast or GradScaler: each parameter is stepped by one rank alone."""

from .trainer import make_trainer

__all__ = ["make_trainer"]
