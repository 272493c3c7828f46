"""The certificate: what ran, on what, and the verdict. Every report is made from it alone.

This module reads certificates, and needs no torch. `clause_entry.py` writes the entry of a clause.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from conformance.errors import UsageError

from . import schema

Certificate = dict[str, Any]

FORMAT = 1
FILE = "certificate.json"
EXIT_CODES = {"failed": 1, "incomplete": 3, "partial": 0, "known-failures": 0, "certified": 0}


def failures(clause: dict[str, Any]) -> list[dict[str, Any]]:
    """The failures in a clause's entry: one for each cause, the most severe first."""
    if "failure" not in clause:
        return []
    return [clause["failure"], *clause.get("further_failures", [])]


def unexcused(clause: dict[str, Any]) -> list[dict[str, Any]]:
    """The failures of a clause that no known failure covers."""
    if clause["status"] != "failed":
        return []
    return [failure for failure in failures(clause) if not failure.get("excused")]


def excused(clause: dict[str, Any], clauses: list[dict[str, Any]]) -> bool:
    """Whether a clause may have the status `not-run` without making the run incomplete.

    It may if all of its cases need more ranks, or if known failures block it and none of those has passed.
    """
    if clause.get("capped"):
        return True
    blockers = clause.get("blocked_by", [])
    for other in clauses:
        if other["id"] in blockers and other["status"] == "passed":
            return False
    return bool(blockers)


def verdict(certificate: Certificate) -> str:
    clauses = certificate["clauses"]
    for clause in clauses:
        if clause["status"] == "failed" or clause.get("stale"):
            return "failed"
    for clause in clauses:
        if clause["status"] == "not-run" and not excused(clause, clauses):
            return "incomplete"
    if certificate["incomplete"] or not any(clause["cases"] for clause in clauses):
        return "incomplete"
    if certificate["narrowed"]:
        return "partial"
    if all(clause["status"] == "passed" for clause in clauses):
        return "certified"
    return "known-failures"


def read(path: Path) -> Certificate:
    """Read and validate a certificate, from its file or from a report folder."""
    file = path
    if path.is_dir():
        file = path / FILE
    try:
        certificate = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the certificate {file}: {error}") from None
    if not isinstance(certificate, dict) or not {"format", "verdict", "clauses"} <= certificate.keys():
        raise UsageError(f"{file} is no certificate: it lacks format, verdict or clauses")
    if certificate["format"] != FORMAT:
        raise UsageError(f"{file} has format {certificate['format']!r}, and this release reads format {FORMAT}")
    violation = schema.first_violation(certificate)
    if violation:
        raise UsageError(f"{file} is no certificate: {violation}")
    for id, times in Counter(clause["id"] for clause in certificate["clauses"]).items():
        if times > 1:
            raise UsageError(f"{file} is no certificate: it has {id} twice")
    return certificate
