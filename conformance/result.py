"""The answer of a check: which properties hold, which fail, and which were not checked and why."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from .errors import CannotRun, Mismatch
from .text import printable

# A property that "cannot be judged" was asked for. One that is "not checked" was not, or does not apply.
Status = Literal["fails", "cannot be judged", "holds", "not checked"]
Verdict = Literal["failed", "incomplete", "passed"]
_GRAVEST_FIRST: tuple[Status, ...] = ("fails", "cannot be judged", "holds", "not checked")


@dataclass(frozen=True)
class PropertyResult:
    """`text` says what was compared, what went wrong, or the reason and the remedy.

    Of a failure, `stage` is the first stage of an update that differs, and `origin` the module or parameter.
    """

    status: Status
    text: str
    stage: str = ""
    origin: str = ""


@dataclass(repr=False)
class Result:
    """What a check found. It prints as one entry for each property, and then the notes.

    Attributes:
        properties: By name. Each has a `status`, which is "holds", "fails", "cannot be judged" or "not checked", and a
            `text`.
        notes: What deserves a look, though no number is wrong.
        arranged: What the check changed in order to compare runs.

    Examples:
        >>> result = Result()
        >>> result.add("ranks", "holds", "6 updates on 2 ranks")
        >>> result.verdict, result.properties["ranks"].status
        ('passed', 'holds')
        >>> print(result)
        ranks holds: 6 updates on 2 ranks
    """

    properties: dict[str, PropertyResult] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    arranged: list[str] = field(default_factory=list)

    def add(self, name: str, status: Status, text: str, stage: str = "", origin: str = "") -> None:
        """The gravest status of a property stands, with the first text that came with it."""
        earlier = self.properties.get(name)
        if earlier is None or _GRAVEST_FIRST.index(status) < _GRAVEST_FIRST.index(earlier.status):
            self.properties[name] = PropertyResult(status, text, stage, origin)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fails(self, name: str) -> bool:
        return name in self.properties and self.properties[name].status == "fails"

    @property
    def verdict(self) -> Verdict:
        """A result in which nothing was checked is incomplete."""
        statuses = {one.status for one in self.properties.values()}
        if "fails" in statuses:
            return "failed"
        if "cannot be judged" in statuses or "holds" not in statuses:
            return "incomplete"
        return "passed"

    def require_passed(self) -> None:
        """Raises `AssertionError` on a fault, and `CannotRun` if incomplete. Either has this as its `result`."""
        __tracebackhide__ = True
        if self.verdict == "passed":
            return
        error: Exception = Mismatch(str(self)) if self.verdict == "failed" else CannotRun(str(self))
        vars(error)["result"] = self
        raise error

    def __str__(self) -> str:
        entries = []
        for status in _GRAVEST_FIRST:
            verb = "is not checked" if status == "not checked" else status
            for name, one in self.properties.items():
                if one.status == status:
                    entries.append(f"{name} {verb}: {one.text}")
        entries += [f"note: {text}" for text in self.notes]
        entries += [f"arranged: {text}" for text in self.arranged]
        return printable("\n".join(textwrap.indent(entry, "  ").lstrip() for entry in entries))

    __repr__ = __str__
