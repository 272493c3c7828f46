"""What the optimizer check found for one dtype, as plain data."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from conformance.text import printable

Status = Literal["failed", "incomplete", "passed"]


@dataclass
class Finding:
    """`lost` maps each piece of state that the load did not bring back to how it differs.

    `driven` says how the optimizer was run, and `symptom` how a failure showed, in a word or two.
    `remark` is what deserves a warning and is no fault.
    """

    dtype: str
    status: Status
    reason: str
    lost: dict[str, str] = field(default_factory=dict)
    driven: str = ""
    symptom: str = ""
    remark: str = ""

    def __str__(self) -> str:
        lines = [f"{self.dtype}: {self.status}: {self.reason}"]
        label = "not restored, though without effect so far" if self.status == "passed" else "not restored"
        lines += [f"{label}: {name}: {how}" for name, how in self.lost.items()]
        lines += [self.remark] if self.remark else []
        lines += [f"driven with {self.driven}"] if self.driven else []
        return textwrap.indent(printable("\n".join(lines)), "    ").lstrip()


def verdict(findings: Iterable[Finding]) -> Status:
    statuses = {finding.status for finding in findings}
    return "failed" if "failed" in statuses else "passed" if statuses == {"passed"} else "incomplete"
