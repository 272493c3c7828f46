"""What goes into a user's own tests: the checks, the errors that they raise, and `clause_tests`."""

import importlib
from typing import TYPE_CHECKING, Any

from .launch import shadowed

if TYPE_CHECKING:
    from conformance.checks import Setup, check_model, check_optimizer, check_script, check_training
    from conformance.errors import CannotRun, UsageError
    from properties.user_tests import clause_tests

__all__ = [
    "CannotRun",
    "Setup",
    "UsageError",
    "check_model",
    "check_optimizer",
    "check_script",
    "check_training",
    "clause_tests",
]


def __getattr__(name: str) -> Any:
    # Late, so that the command line starts without torch, and can report a shadowed package.
    if name not in __all__:
        raise AttributeError(f"module 'torchcert' has no attribute {name!r}")
    if name == "clause_tests":
        module, needed = "properties.user_tests", ["conformance", "properties", "reference"]
    elif name in ("CannotRun", "UsageError"):
        module, needed = "conformance.errors", ["conformance"]
    else:
        module, needed = "conformance.checks", ["conformance"]
    message = shadowed(needed)
    if message:
        raise ImportError(message)
    return getattr(importlib.import_module(module), name)
