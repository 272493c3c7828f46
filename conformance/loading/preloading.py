"""`--preload`: what a fork server imports for an implementation, so that its workers need not."""

import importlib
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from conformance.errors import UsageError

from . import name_clashes, sources

_MOST_SECONDS = 120  # a server that is still importing does not see its owner die

_imported: set[str] = set()
_errors: list[str] = []


def preload(names: Sequence[str]) -> None:
    """In a fork server. Its workers report what went wrong, since they can reach the user from any machine."""
    before = set(sys.modules)
    previous_handler = signal.signal(signal.SIGALRM, _too_slow)
    for name in names:
        name_clashes.watch_imports()
        sources.watch_loading()
        signal.alarm(_MOST_SECONDS)
        try:
            importlib.import_module(name)
            if sys.modules["torch"].cuda.is_initialized():
                raise UsageError("it starts CUDA, which a forked worker cannot use")
        except BaseException as error:
            cause = traceback.format_exception_only(error)[-1].strip()
            if isinstance(error, UsageError):
                cause = str(error)
            _errors.append(f"--preload {name} failed: {cause}")
            break
        finally:
            signal.alarm(0)
    signal.signal(signal.SIGALRM, previous_handler)
    _imported.update(sys.modules.keys() - before)


def _too_slow(*_: object) -> NoReturn:
    raise UsageError(f"it was not imported within {_MOST_SECONDS} s")


def require_success() -> None:
    if _errors:
        raise UsageError(_errors[0])


def other_modules() -> list[str]:
    """Those that are loaded now, and were not loaded for the implementation."""
    return [name for name in list(sys.modules) if name not in _imported]
