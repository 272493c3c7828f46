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

_MOST_LINES, _MOST_CALLS = 14, 60


def print_start(impl: str, clauses: int, profile: str, seed: int) -> None:
    print(printable(f"Checking {impl} against {clauses} clauses (profile {profile}, seed {seed})"), flush=True)


def print_progress(entry: dict[str, Any], done: int, total: int) -> None:
    counts = f"{entry['cases']:>5} cases {entry['seconds']:>5.1f} s"
    print(
        f"[{done:>2}/{total}] {entry['status']:<13} {entry['id']:<27} {counts}  {wording.shares(entry)}".rstrip(),
        flush=True,
    )


def print_summary(certificate: Certificate, report: Path | None) -> None:
    """Without a `report`, which could not be written, this is the only record, and leaves nothing out."""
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
    if found := answers.lines(certificate):
        print("", *found, sep="\n")
    print("", *wording.coverage(certificate), *wording.caveats(certificate), *_places(certificate, report), sep="\n")
    print(wording.verdict_line(certificate), flush=True)


def _places(certificate: Certificate, report: Path | None) -> list[str]:
    if report is None:
        return ["Report: none"]
    names = certificate.get("reports", {})
    moved = [
        f"{report / usual} is not torchcert's and stays as it is: this run's is {report / name}"
        for usual, name in names.items()
        if name != usual
    ]
    return [*moved, f"Report: {report / names.get('report.html', 'report.html')}"]


def describe(clause: dict[str, Any], whole: bool = False) -> str:
    """Each of its causes that no entry excuses."""
    return "\n\n".join(_describe(clause, failure, whole) for failure in unexcused(clause))


def describe_group(group: Group) -> str:
    first = _describe(group.clause, group.failure)
    if len(group.ids) == 1:
        return first
    ids = textwrap.fill(", ".join(group.ids), 108, break_on_hyphens=False)
    return f"{len(group.ids)} clauses for one cause, as in {first}\n{_field('clauses', ids)}"


def _describe(clause: dict[str, Any], failure: dict[str, Any], whole: bool = False) -> str:
    excuse = f"allow a {failure['kind']}" if failure["kind"] in ("hang", "crash") else "name this cause"
    fields = {
        "requires": textwrap.fill(clause["requirement"], 108),
        "found": wording.headline(failure),
        "cause": failure.get("cause", ""),
        "where": failure["details"],
        "calls": failure.get("transcript", ""),
        "case": "" if failure.get("transcript") else failure["case"],
        "known": f"the entry does not {excuse}" if "known_failure" in clause else wording.other_torch(clause),
    }
    shown = (_field(label, text, whole) for label, text in fields.items() if text)
    return "\n".join([f"{clause['id']} ({clause['level']})", *shown])


def _field(label: str, text: str, whole: bool = True) -> str:
    lines = text.splitlines()
    if not whole and label == "calls":  # the last ones are those that matter
        lines = [
            line[:400]
            for line in ["... (the report has the start)"] * (len(lines) > _MOST_CALLS) + lines[-_MOST_CALLS:]
        ]
    elif not whole:
        rest = ["... (the report has the rest)"] if len(lines) > _MOST_LINES else []
        lines = [*(line[:400] for line in lines[:_MOST_LINES]), *rest]
    return f"  {label + ':':<10}" + f"\n{'':12}".join(lines)
