"""What the check found, by property."""

import textwrap
from dataclasses import dataclass, field


@dataclass
class Report:
    """The first finding of a property stands, and layouts are tried from the smallest up."""

    faults: dict[str, list[str]] = field(default_factory=dict)
    undecided: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def fault(self, name: str, *lines: str) -> None:
        self.faults.setdefault(name, list(filter(None, lines)))

    def doubt(self, name: str, reason: str) -> None:
        self.undecided.setdefault(name, reason)

    def __str__(self) -> str:
        faults = [f"{name} fails: " + "\n".join(lines) for name, lines in self.faults.items()]
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.undecided.items():
            by_reason.setdefault(reason, []).extend([name] if name not in self.faults else [])
        doubts = [f"{' and '.join(names)} cannot be judged: {reason}" for reason, names in by_reason.items() if names]
        return "\n".join(textwrap.indent(entry, "  ").lstrip() for entry in (*faults, *doubts))
