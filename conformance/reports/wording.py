"""Sentences and counts that several reports share."""

from collections import Counter
from typing import Any

from conformance.verdict.certificate import Certificate

STATUSES = ("passed", "failed", "known-failure", "not-run")
_ONE_MACHINE = "One machine: without --shared-folder, cases with a checkpoint ran on its {} rank(s) alone"
STALE = "it is listed as a known failure, but passed all of its cases: remove the entry"
_CATEGORIES = {
    "defect": "A defect.",
    "by-design": "By design.",
    "not-offered": "Not offered.",
    "set-up": "Due to the set-up, and not to the library.",
}


def verdict_line(certificate: Certificate) -> str:
    sizes, hardware = ", ".join(map(str, certificate["world_sizes"])), certificate["hardware"]
    device = certificate["device"]
    for kind in ("physical", "simulated"):
        if count := hardware.get(f"{kind}_devices"):
            device += f" ({count} {kind}{', shared by ranks' * hardware['ranks_shared_devices']})"
    facts = [
        certificate["implementation"]["name"],
        f"level {certificate['level']}",
        f"device {device}",
        f"world sizes {sizes}" if sizes else "no case on several ranks",
        f"parts {', '.join(certificate['parts']) or 'none'}",
        f"unclaimed {', '.join(certificate['unclaimed_parts']) or 'none'}",
    ]
    return f"{certificate['verdict']}: {'; '.join(facts)}"


def tally(certificate: Certificate) -> list[list[Any]]:
    """A header, then a row for each part and level."""
    rows: dict[tuple[str, str], Counter[str]] = {}
    for clause in certificate["clauses"]:
        rows.setdefault((clause["part"], clause["level"]), Counter()).update(
            {clause["status"]: 1, "cases": clause["cases"]}
        )
    columns = (*STATUSES, "cases")
    return [["part", "level", *columns], *([*key, *(row[name] for name in columns)] for key, row in rows.items())]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def other_torch(clause: dict[str, Any]) -> str:
    versions = clause.get("known_failure_for_torch")
    return f"its known-failure entry is only for torch {versions}" if versions else ""


def known_reason(clause: dict[str, Any]) -> str:
    """What a listed clause's entry says, but for its upstream report."""
    sentences = [clause["known_failure"]]
    if clause.get("known_failure_category") in _CATEGORIES:
        sentences.insert(0, _CATEGORIES[clause["known_failure_category"]])
    if "known_failure_documented" in clause:
        sentences.append(f"(Documented in: {clause['known_failure_documented']})")
    return " ".join(sentences)


def known_line(clause: dict[str, Any]) -> str:
    """All that the entry says, for a report that has no links."""
    if "known_failure_upstream" in clause:
        return f"{known_reason(clause)} Upstream report: {clause['known_failure_upstream']}"
    return known_reason(clause)


def headline(failure: dict[str, Any]) -> str:
    where = f" on rank {failure['rank']} of {failure['world_size']}" if failure["world_size"] > 1 else ""
    return f"{failure['kind']}{where}: {failure['message']}"


def coverage(certificate: Certificate) -> list[str]:
    """Empty for `quick`, and for an older certificate."""
    met, due = (sum(c.get("combinations", {}).get(key, 0) for c in certificate["clauses"]) for key in ("met", "due"))
    what = "pairs and triples" if certificate.get("profile") == "deep" else "pairs"
    return [f"Features that met: {met} of {due} valid {what} ({1000 * met // due / 10:g}%)"] if due else []


def caveats(certificate: Certificate) -> list[str]:
    """Why the run covers less than everything."""
    reasons: dict[str, list[str]] = {}
    for clause in certificate["clauses"]:
        if clause["status"] == "not-run":
            reasons.setdefault(clause["reason"], []).append(clause["id"])
    return [
        *(f"Narrowed: {way}" for way in certificate["narrowed"]),
        *([_ONE_MACHINE.format(ranks)] if (ranks := certificate.get("checkpoints_on_one_machine")) else []),
        *(f"Not run: {ids[0] if len(ids) == 1 else f'{len(ids)} clauses'}: {why}" for why, ids in reasons.items()),
        *(f"Not applied: {c['id']}: {other_torch(c)}" for c in certificate["clauses"] if other_torch(c)),
        *_thinned(certificate["clauses"]),
        *(_refusals(clause) for clause in certificate["clauses"] if clause.get("refused")),
        *([f"Incomplete: {certificate['incomplete']}"] if certificate["incomplete"] else []),
    ]


def _refusals(clause: dict[str, Any]) -> str:
    """A clause that allows a refusal passes without the thing having been done."""
    if clause["refused"] < clause["cases"]:
        return f"Refused: {clause['refused']} of {clause['cases']} cases of {clause['id']}, as the clause allows"
    consequence = "nothing was resharded" if clause["id"] == "trainer.reshard" else "the clause allows that"
    return f"Refused: all {counted(clause['cases'], 'case')} of {clause['id']}: {consequence}"


def _thinned(clauses: list[dict[str, Any]]) -> list[str]:
    """The cases that said less than they were written to. An older certificate has no such counts."""
    recent = [clause for clause in clauses if "compared" in clause]
    total = sum(clause["cases"] + clause["inapplicable"] for clause in recent)
    lines = []
    if uncompared := total - sum(clause["compared"] for clause in recent):
        rejected = sum(clause["inapplicable"] for clause in recent)
        lines.append(
            f"Not compared: {uncompared} of {total} cases "
            f"({rejected} inapplicable, {uncompared - rejected} that did not reach their clause's point)"
        )
    if untried := [clause["not_tried"] for clause in clauses if clause.get("not_tried")]:
        lines.append(
            f"Not tried: {counted(sum(untried), 'further case')} of {counted(len(untried), 'clause')} "
            "that had hung, or whose failures took too many new processes"
        )
    if rewritten := sum(clause["rewritten"] for clause in recent):
        owners = sum((Counter(clause["rewritten_for"]) for clause in recent), Counter[str]())
        lines.append(
            f"Rewritten: {rewritten} of {total} cases ran without a feature that the implementation lacks: "
            + ", ".join(f"{id} ({count})" for id, count in owners.most_common())
        )
    return lines


def shares(clause: dict[str, Any]) -> str:
    """Empty if every case was compared as it was written."""
    counts = {
        "not compared": clause["cases"] - clause.get("compared", clause["cases"]),
        "inapplicable": clause["inapplicable"],
        "rewritten": clause.get("rewritten", 0),
        "refused": clause.get("refused", 0),
        "not tried": clause.get("not_tried", 0),
    }
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)
