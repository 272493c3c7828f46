"""Writes the script that shows one failure again. The script calls `conformance.reproducer.replay`."""

import pprint
import textwrap
from pathlib import Path
from typing import Any

from conformance.clauses.case import to_data
from conformance.clauses.clause import Clause
from conformance.errors import Failure
from conformance.loading import implementation
from conformance.text import printable
from conformance.verdict.clause_entry import transcript
from conformance.verdict.outcome import Finding

from .settings import Settings

FORMAT = 2


def script(clause: Clause, finding: Finding, settings: Settings) -> str:
    stored = []
    for trial in finding.witness:
        stored.append({"world_size": trial.world_size, "kind": type(trial.case).__name__, "case": to_data(trial.case)})
    cases = pprint.pformat(stored, width=100, sort_dicts=False).replace("\n", "\n" + " " * len("CASES = "))
    keywords = ""
    for name, value in _replay_keywords(settings).items():
        keywords += f", {name}={value!r}"
    return f'''\
"""Exits with 1 while the fault is there, and with 0 once it is fixed. An argument names another implementation."""

{_comments(clause, finding.failure)}

from math import inf, nan  # noqa: F401

from conformance.reproducer import replay

# What the fields mean, and their defaults: {type(finding.witness[-1].case).__module__}
CASES = {cases}

if __name__ == "__main__":
    raise SystemExit(replay({clause.id!r}, CASES, format={FORMAT}{keywords}))
'''


def _replay_keywords(settings: Settings) -> dict[str, Any]:
    """The implementation, and the settings that differ from the defaults of `replay`."""
    keywords: dict[str, Any] = {"impl": implementation.absolute(settings.impl)}
    if keywords["impl"] == settings.impl and settings.impl not in implementation.bundled():
        keywords["folder"] = str(Path(settings.folder).resolve())
    placement = settings.placement
    if placement.device != "cpu" or placement.backend not in (None, "gloo"):
        keywords |= {"device": placement.device, "backend": placement.backend, "shared": placement.shared}
    if settings.timeout:
        keywords["timeout"] = settings.timeout
    return keywords


def _comments(clause: Clause, failure: Failure) -> str:
    lines = [
        _as_comment(f"{clause.id}: {clause.requirement}"),
        "#",
        _as_comment(f"Seen: {printable(failure.message)[:400]}"),
    ]
    calls = transcript(failure)
    if calls:
        lines += ["#", "# The calls of the last case:", "#"]
        for line in calls.splitlines():
            lines.append(f"#     {line}")
    return "\n".join(lines)


def _as_comment(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="# ", subsequent_indent="# ")
