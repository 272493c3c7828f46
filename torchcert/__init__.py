"""What goes into a user's own tests: `check_training`, `check_model`, `check_optimizer` and `clause_tests`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance.checks import check_model, check_optimizer, check_training
    from properties.user_tests import clause_tests

__all__ = ["check_model", "check_optimizer", "check_training", "clause_tests"]


def __getattr__(name: str) -> Any:
    # Late, so that the command line starts without torch, and can report a shadowed package.
    if name not in __all__:
        raise AttributeError(f"module 'torchcert' has no attribute {name!r}")
    from .launch import shadowed

    if message := shadowed():
        raise ImportError(message)
    return getattr(
        importlib.import_module("properties.user_tests" if name == "clause_tests" else "conformance.checks"), name
    )
