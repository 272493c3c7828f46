"""Wraps standard output and error, so that a closed pipe or a full disk does not end a command."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class Stream:
    """After a closed pipe it drops its text. After any other error it is `lost`, and writes to `fallback`."""

    def __init__(self, stream: TextIO, fallback: "Stream | None" = None) -> None:
        self._stream, self._fallback, self.lost = stream, fallback, False

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:  # or the interpreter's last flush would fail too
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self.lost = not isinstance(error, BrokenPipeError)
            if self.lost and self._fallback:
                self._fallback.write(f"torchcert: cannot write to standard output: {error}\n")
        if self.lost and self._fallback:
            self._fallback.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def guarded() -> Iterator[Stream]:
    """Yields standard output. A stream that was closed from the start is `None`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    errors: Any = Stream(sys.stderr or io.StringIO())
    output: Any = Stream(sys.stdout or io.StringIO(), errors)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield output
