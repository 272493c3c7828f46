"""The calls of a case, as lines of PyTorch.

An operation writes its calls as source, which is both run and kept. So what is shown cannot differ from what ran.
"""

import math
from functools import lru_cache
from types import CodeType
from typing import Any

_lines: list[str] = []


def lines() -> list[str]:
    """What this process has run since `clear`."""
    return list(_lines)


def clear() -> None:
    _lines.clear()


def remark(text: str) -> None:
    """Add a comment to the transcript."""
    for line in text.splitlines():
        _lines.append(f"# {line}")


class Scope:
    """Runs source with the variables of one side of a comparison. Only a `shown` side goes into the transcript."""

    def __init__(self, names: dict[str, Any], shown: bool = True) -> None:
        self.names, self.shown = {"inf": math.inf, "nan": math.nan, **names}, shown

    def run(self, source: str, comment: str = "") -> None:
        self._show(source, comment)
        exec(_compiled(source, "exec"), self.names)

    def read(self, expression: str, comment: str = "") -> Any:
        self._show(expression, comment)
        return eval(_compiled(expression, "eval"), self.names)

    def __getitem__(self, name: str) -> Any:
        return self.names[name]

    def _show(self, source: str, comment: str) -> None:
        if self.shown:
            _lines.extend(f"{source}  # {comment}".removesuffix("  # ").split("\n"))


@lru_cache(maxsize=4096)
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<transcript>", mode)


def call(function: str, /, *args: str, **keywords: str) -> str:
    """The source of a call, from that of its arguments. Empty ones are left out."""
    arguments = list(filter(None, args))
    for name, value in keywords.items():
        if value:
            arguments.append(f"{name}={value}")
    return f"{function}({', '.join(arguments)})"


def within(header: str, *body: str) -> str:
    """A block, or just its body where there is no header."""
    text = "\n".join(filter(None, body))
    if not header:
        return text
    return f"{header}:\n    " + text.replace("\n", "\n    ")


def sources(values: dict[str, Any]) -> dict[str, str]:
    """The source of each value, for the keywords of `call`."""
    return {name: repr(value) for name, value in values.items()}
