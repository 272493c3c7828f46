"""The operations of a case. Each says when it is possible, which calls it makes, and what it compares."""

from .refusals import BuildEmpty, BuildInvalid, BuildValid, Miscount, RefuseSparse
from .registry import LookUp, Register
from .training import Edit, HalveRate, Newcomers, Rival, Steps

__all__ = [
    "BuildEmpty",
    "BuildInvalid",
    "BuildValid",
    "Edit",
    "HalveRate",
    "LookUp",
    "Miscount",
    "Newcomers",
    "RefuseSparse",
    "Register",
    "Rival",
    "Steps",
]
