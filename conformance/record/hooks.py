"""Replaces functions and kernels of torch for the length of a run, and finds the user's line that called them."""

import sys
import sysconfig
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from conformance import _torch_private
from conformance.loading.locations import ROOT

_NOT_THE_USERS = (str(ROOT / "conformance"), sysconfig.get_path("stdlib"), "<")


class Hooks(ExitStack):
    """All is undone when it closes."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls go to `wrapper(original, *args, **kwargs)`, except while torch.compile traces them."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        self.replace(owner, name, wrapped)

    def wrap_kernels(self, key: str, wrappers: dict[str, Callable[..., Any]]) -> None:
        """As `wrap`, in the dispatcher. That also reaches calls from C++, and forwards that a backward repeats."""
        library = self.enter_context(_torch_private.scoped_library("aten", "IMPL"))
        wrappers = dict(wrappers)
        self.callback(wrappers.clear)  # torch keeps its reference to a kernel that was removed
        for operator in wrappers:
            kernel = torch.library.get_kernel(f"aten::{operator}", key.replace("CompositeImplicitAutograd", "CPU"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(operator, partial(_call_wrapper, wrappers, operator, kernel), key, with_keyset=True)


def _call_wrapper(wrappers: dict[str, Any], name: str, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrappers[name](partial(kernel.call_boxed, keys), *args, **kwargs)


def users_line() -> str:
    """The innermost call in the user's own files, or else in a library other than torch."""
    frame, in_library = sys._getframe(1), ""
    while frame.f_back is not None:
        frame = frame.f_back
        file = frame.f_code.co_filename
        line = f"{Path(file).name}:{frame.f_lineno}"
        if "-packages/" not in file and not file.startswith(_NOT_THE_USERS):
            return line
        if "-packages/" in file and "/torch/" not in file and not file.startswith(_NOT_THE_USERS[0]):
            in_library = in_library or line
    return in_library
