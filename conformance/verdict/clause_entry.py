"""Turns the outcome of a clause into its entry in the certificate, and so decides its status."""

import math
import pprint
from collections.abc import Collection
from typing import Any

from conformance.clauses.case import to_data
from conformance.clauses.clause import Clause
from conformance.errors import Failure
from conformance.text import printable

from . import floor
from .known_failures import KnownFailure
from .outcome import Finding, Outcome

_COPIED_FROM_OUTCOME = (
    "cases",
    "cases_on_ranks",
    "inapplicable",
    "left_out",
    "compared",
    "left_to",
    "rewritten",
    "rewritten_for",
    "refused",
    "refused_its_point",
    "world_sizes",
    "digest",
    "seconds",
)


def clause_entry(
    clause: Clause, outcome: Outcome, known: KnownFailure | None, all_cases: bool, listed: Collection[str] = ()
) -> dict[str, Any]:
    """Build the clause's entry.

    Args:
        clause: The clause.
        outcome: What came of running it.
        known: Its entry in the known-failures file, if it has one.
        all_cases: Whether neither the profile nor `--world-size` took cases from it. Only then can `known` be stale.
        listed: The ids of all the known failures that apply to this run.
    """
    entry: dict[str, Any] = {
        "id": clause.id,
        "part": clause.part,
        "level": clause.level,
        "requirement": clause.requirement,
        "status": "passed",
    }
    for name in _COPIED_FROM_OUTCOME:
        entry[name] = getattr(outcome, name)
    met, due = outcome.combinations
    entry["combinations"] = {"met": met, "due": due}

    if known and known.only_for:
        entry["known_failure_for_torch"] = printable(known.only_for)
        known = None
    if known:
        entry |= known.for_certificate()

    if outcome.failure:
        return entry | _failure_keys(outcome, known, outcome.first_kind or outcome.failure.kind)
    if outcome.not_run:
        return entry | {"status": "not-run", "reason": printable(outcome.not_run)}
    shortfall = floor.shortfall(outcome, listed)
    if shortfall:
        return entry | {"status": "not-run"} | shortfall
    if not outcome.cases:
        return entry | {"status": "not-run", "reason": "all of its cases need more ranks", "capped": True}
    if known and all_cases and not outcome.left_out:
        entry["stale"] = True
    return entry


def _failure_keys(outcome: Outcome, known: KnownFailure | None, first_kind: str) -> dict[str, Any]:
    status = "known-failure"
    failures = []
    for number, finding in enumerate(outcome.findings, 1):
        excused = known is not None and known.excuses(finding.failure, first_kind)
        if not excused:
            status = "failed"
        failures.append(_failure_entry(outcome.id, finding, number) | {"excused": excused})
    return {"status": status, "failure": failures[0], "further_failures": failures[1:], "not_tried": outcome.not_tried}


def _failure_entry(clause_id: str, finding: Finding, number: int) -> dict[str, Any]:
    failure = finding.failure
    trial = finding.witness[-1]
    reproducer = f"reproducers/{clause_id}.py"
    if number > 1:
        reproducer = f"reproducers/{clause_id}.cause-{number}.py"
    return {
        "kind": failure.kind,
        "rank": failure.rank,
        "message": printable(failure.message),
        "details": printable(failure.details),
        "errors": [[_finite_or_none(error), _finite_or_none(tolerance)] for error, tolerance in failure.errors],
        "world_size": trial.world_size,
        "case": pprint.pformat(to_data(trial.case), width=100, sort_dicts=False),
        "transcript": transcript(failure),
        "reproducer": reproducer,
        "cause": printable(failure.cause.name),
        "harm": failure.cause.harm,
        "origin": printable(failure.origin),
        "cases": finding.cases,
    }


def _finite_or_none(value: float) -> float | None:
    """JSON has neither infinity nor NaN."""
    return value if value < math.inf else None


def transcript(failure: Failure) -> str:
    """The calls that were made, and then a comment that says what came of them."""
    if not failure.calls:
        return ""
    ending = failure.message.strip().partition("\n")[0][:400]
    if failure.kind == "error":
        ending = f"raises {ending}"
    elif failure.kind != "mismatch":
        ending = f"one of these calls ends in a {failure.kind}: {ending}"
    return printable("\n".join([*failure.calls, f"# {ending}"]))
