"""For adapters whose library is not a dependency of torchcert."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UsageError


@contextmanager
def installed_by(command: str) -> Iterator[None]:
    """Turns a failed import into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"it needs the package {error.name}. In a clone of torchcert, run: {command}") from None
