"""The certificate: what ran, on what, and the verdict. Every report is made from it alone."""

import json
import pprint
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conformance.clauses.case import to_data
from conformance.errors import Failure, UsageError
from conformance.text import printable

from . import floor, shape

if TYPE_CHECKING:  # reading a certificate needs no torch
    from conformance.clauses.clause import Clause

    from .known_failures import Entry
    from .outcome import Finding, Outcome

Certificate = dict[str, Any]

FORMAT = 1
FILE = "certificate.json"
EXIT_CODES = {"failed": 1, "incomplete": 3, "partial": 0, "known-failures": 0, "certified": 0}


def clause_entry(
    clause: "Clause", outcome: "Outcome", known: "Entry | None", all_cases: bool, listed: Collection[str] = ()
) -> dict[str, Any]:
    """`all_cases`: neither the profile nor a cap took cases from this clause. `listed`: all the known failures."""
    counts = (
        *("cases", "cases_on_ranks", "inapplicable", "left_out", "compared", "left_to", "rewritten", "rewritten_for"),
        *("refused", "refused_its_point", "world_sizes", "digest", "seconds"),
    )
    entry: dict[str, Any] = {"id": clause.id, "part": clause.part, "level": clause.level}
    entry |= {"requirement": clause.requirement, "status": "passed"} | {name: getattr(outcome, name) for name in counts}
    entry["combinations"] = dict(zip(("met", "due"), outcome.combinations, strict=True))
    if known and known.only_for:
        entry["known_failure_for_torch"], known = printable(known.only_for), None
    if known:
        entry |= known.for_certificate()
    if outcome.failure:
        first = outcome.first_kind or outcome.failure.kind
        gravest, *further = shown = [
            _failure_entry(clause.id, finding, number)
            | {"excused": bool(known and known.excuses(finding.failure, first))}
            for number, finding in enumerate(outcome.findings, 1)
        ]
        status = "known-failure" if all(failure["excused"] for failure in shown) else "failed"
        return entry | {
            "status": status,
            "failure": gravest,
            "further_failures": further,
            "not_tried": outcome.not_tried,
        }
    if outcome.not_run:
        return entry | {"status": "not-run", "reason": printable(outcome.not_run)}
    if shortfall := floor.shortfall(outcome, listed):
        return entry | {"status": "not-run"} | shortfall | {"reason": printable(shortfall["reason"])}
    if not outcome.cases:
        return entry | {"status": "not-run", "reason": "all of its cases need more ranks", "capped": True}
    return entry | ({"stale": True} if known and all_cases and not outcome.left_out else {})


def _failure_entry(id: str, finding: "Finding", number: int) -> dict[str, Any]:
    failure, last = finding.failure, finding.witness[-1]
    return {
        "kind": failure.kind,
        "rank": failure.rank,
        "message": printable(failure.message),
        "details": printable(failure.details),
        "errors": [[value if value < float("inf") else None for value in pair] for pair in failure.errors],
        "world_size": last.world_size,
        "case": pprint.pformat(to_data(last.case), width=100, sort_dicts=False),
        "transcript": transcript(failure),
        "reproducer": f"reproducers/{id}{f'.cause-{number}' if number > 1 else ''}.py",
        "cause": printable(failure.cause.name),
        "harm": failure.cause.harm,
        "origin": printable(failure.origin),
        "cases": finding.cases,
    }


def transcript(failure: Failure) -> str:
    """The calls that were made, and then what came of them."""
    lead = {"mismatch": "", "error": "raises "}.get(failure.kind, f"one of these calls ends in a {failure.kind}: ")
    ending = lead + failure.message.strip().partition("\n")[0][:400]
    return printable("\n".join([*failure.calls, f"# {ending}"])) if failure.calls else ""


def failures(clause: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each cause, the gravest first."""
    return [clause["failure"], *clause.get("further_failures", [])] if "failure" in clause else []


def unexcused(clause: dict[str, Any]) -> list[dict[str, Any]]:
    return [failure for failure in failures(clause) if clause["status"] == "failed" and not failure.get("excused")]


def excused(clause: dict[str, Any], clauses: list[dict[str, Any]]) -> bool:
    """Whether a clause that did not run is accounted for: by a cap, or by known failures none of which passed."""
    blockers = clause.get("blocked_by", [])
    mended = any(other["id"] in blockers and other["status"] == "passed" for other in clauses)
    return bool(clause.get("capped") or (blockers and not mended))


def verdict(certificate: Certificate) -> str:
    clauses = certificate["clauses"]
    if any(clause["status"] == "failed" or clause.get("stale") for clause in clauses):
        return "failed"
    unfinished = any(clause["status"] == "not-run" and not excused(clause, clauses) for clause in clauses)
    if certificate["incomplete"] or unfinished or not any(clause["cases"] for clause in clauses):
        return "incomplete"
    if certificate["narrowed"]:
        return "partial"
    return "certified" if all(clause["status"] == "passed" for clause in clauses) else "known-failures"


def read(path: Path) -> Certificate:
    """From the file, or from a report folder."""
    file = path / FILE if path.is_dir() else path
    try:
        certificate = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the certificate {file}: {error}") from None
    if not isinstance(certificate, dict) or not {"format", "verdict", "clauses"} <= certificate.keys():
        raise UsageError(f"{file} is no certificate: it lacks format, verdict or clauses")
    if certificate["format"] != FORMAT:
        raise UsageError(f"{file} has format {certificate['format']!r}, and this release reads format {FORMAT}")
    if flaw := shape.flaw(certificate):
        raise UsageError(f"{file} is no certificate: {flaw}")
    if twice := [id for id, times in Counter(clause["id"] for clause in certificate["clauses"]).items() if times > 1]:
        raise UsageError(f"{file} is no certificate: it has {twice[0]} twice")
    return certificate
