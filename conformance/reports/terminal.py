"""Progress, then a summary by part and level, then each cause of failure, then the verdict."""

import shlex
import sys
import textwrap
from pathlib import Path
from typing import Any

from conformance.text import printable
from conformance.verdict.certificate import Certificate, unexcused

from . import answers, wording
from .grouping import Group, groups

_MOST_LINES = 14
_MOST_CALLS = 60
_MOST_COLUMNS = 400


def print_start(impl: str, clauses: int, profile: str, seed: int) -> None:
    print(printable(f"Checking {impl} against {clauses} clauses (profile {profile}, seed {seed})"), flush=True)


def print_progress(entry: dict[str, Any], done: int, total: int) -> None:
    counts = f"{entry['cases']:>5} cases {entry['seconds']:>5.1f} s"
    print(
        f"[{done:>2}/{total}] {entry['status']:<13} {entry['id']:<27} {counts}  {wording.shares(entry)}".rstrip(),
        flush=True,
    )


def print_summary(certificate: Certificate, report: Path | None) -> None:
    """`report` is None if the folder could not be written. Then this is the only record, and nothing is shortened."""
    print()
    for part, level, *counts in wording.tally(certificate):
        print(f"{part:<16} {level:<6}", *(f"{count:>13}" for count in counts))
    if report is None:
        for clause in filter(unexcused, certificate["clauses"]):
            print(f"\nFAILED {describe(clause, whole=True)}")
    else:
        for group in groups(certificate, unexcused):
            command = shlex.join([sys.executable, str(report / group.failure["reproducer"])])
            print(f"\nFAILED {describe_group(group)}\n{_field('again', command)}")
    for clause in certificate["clauses"]:
        if clause.get("stale"):
            print(f"\nSTALE {clause['id']}: {wording.STALE}")
    answer_lines = answers.lines(certificate)
    if answer_lines:
        print("", *answer_lines, sep="\n")
    print(
        "", *wording.coverage(certificate), *wording.caveats(certificate), *_report_lines(certificate, report), sep="\n"
    )
    print(wording.verdict_line(certificate), flush=True)


def _report_lines(certificate: Certificate, report: Path | None) -> list[str]:
    if report is None:
        return ["Report: none"]
    names = certificate.get("reports", {})
    lines = []
    for usual, name in names.items():
        if name != usual:
            lines.append(f"{report / usual} is not torchcert's and stays as it is: this run's is {report / name}")
    lines.append(f"Report: {report / names.get('report.html', 'report.html')}")
    return lines


def describe(clause: dict[str, Any], whole: bool = False) -> str:
    """The failures of a clause that no known failure covers."""
    return "\n\n".join(_describe(clause, failure, whole) for failure in unexcused(clause))


def describe_group(group: Group) -> str:
    first = _describe(group.clause, group.failure)
    if len(group.ids) == 1:
        return first
    ids = textwrap.fill(", ".join(group.ids), 108, break_on_hyphens=False)
    return f"{len(group.ids)} clauses for one cause, as in {first}\n{_field('clauses', ids)}"


def _describe(clause: dict[str, Any], failure: dict[str, Any], whole: bool = False) -> str:
    fields = {
        "requires": textwrap.fill(clause["requirement"], 108),
        "found": wording.headline(failure),
        "cause": failure.get("cause", ""),
        "where": failure["details"],
    }
    if failure.get("transcript"):
        fields["calls"] = failure["transcript"]
    else:
        fields["case"] = failure["case"]
    fields["known"] = _why_not_excused(clause, failure)

    lines = [f"{clause['id']} ({clause['level']})"]
    for label, text in fields.items():
        if text:
            lines.append(_field(label, text, whole))
    return "\n".join(lines)


def _why_not_excused(clause: dict[str, Any], failure: dict[str, Any]) -> str:
    """Empty if the clause has no entry among the known failures."""
    if "known_failure" not in clause:
        return wording.other_torch(clause)
    if failure["kind"] in ("hang", "crash"):
        return f"the entry does not allow a {failure['kind']}"
    return "the entry does not name this cause"


def _field(label: str, text: str, whole: bool = True) -> str:
    lines = text.splitlines()
    if not whole:
        if label == "calls":  # the last ones are those that matter
            if len(lines) > _MOST_CALLS:
                lines = ["... (the report has the start)", *lines[-_MOST_CALLS:]]
        elif len(lines) > _MOST_LINES:
            lines = [*lines[:_MOST_LINES], "... (the report has the rest)"]
        lines = [line[:_MOST_COLUMNS] for line in lines]
    return f"  {label + ':':<10}" + f"\n{'':12}".join(lines)
