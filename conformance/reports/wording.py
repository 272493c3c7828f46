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
    hardware = certificate["hardware"]
    device = certificate["device"]
    for kind in ("physical", "simulated"):
        count = hardware.get(f"{kind}_devices")
        if count and hardware["ranks_shared_devices"]:
            device += f" ({count} {kind}, shared by ranks)"
        elif count:
            device += f" ({count} {kind})"
    sizes = "no case on several ranks"
    if certificate["world_sizes"]:
        sizes = f"world sizes {', '.join(map(str, certificate['world_sizes']))}"
    facts = [
        certificate["implementation"]["name"],
        f"level {certificate['level']}",
        f"device {device}",
        sizes,
        f"parts {', '.join(certificate['parts']) or 'none'}",
        f"unclaimed {', '.join(certificate['unclaimed_parts']) or 'none'}",
    ]
    return f"{certificate['verdict']}: {'; '.join(facts)}"


def tally(certificate: Certificate) -> list[list[Any]]:
    """A header, then a row for each part and level."""
    counters: dict[tuple[str, str], Counter[str]] = {}
    for clause in certificate["clauses"]:
        counter = counters.setdefault((clause["part"], clause["level"]), Counter())
        counter[clause["status"]] += 1
        counter["cases"] += clause["cases"]
    columns = (*STATUSES, "cases")
    table: list[list[Any]] = [["part", "level", *columns]]
    for (part, level), counter in counters.items():
        counts = [counter[column] for column in columns]
        table.append([part, level, *counts])
    return table


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def other_torch(clause: dict[str, Any]) -> str:
    versions = clause.get("known_failure_for_torch")
    if not versions:
        return ""
    return f"its known-failure entry is only for torch {versions}"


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
    where = ""
    if failure["world_size"] > 1:
        where = f" on rank {failure['rank']} of {failure['world_size']}"
    return f"{failure['kind']}{where}: {failure['message']}"


def coverage(certificate: Certificate) -> list[str]:
    """A line on the combinations of features that were covered. None for `quick`, or for an older certificate."""
    met = 0
    due = 0
    for clause in certificate["clauses"]:
        combinations = clause.get("combinations", {})
        met += combinations.get("met", 0)
        due += combinations.get("due", 0)
    if not due:
        return []
    what = "pairs and triples" if certificate.get("profile") == "deep" else "pairs"
    percent = 1000 * met // due / 10  # rounded down, so that 100% means all
    return [f"Feature coverage: {met} of {due} valid {what} ({percent:g}%)"]


def caveats(certificate: Certificate) -> list[str]:
    """Why the run covers less than everything."""
    clauses = certificate["clauses"]
    lines = []
    for way in certificate["narrowed"]:
        lines.append(f"Narrowed: {way}")
    if certificate.get("checkpoints_on_one_machine"):
        lines.append(_ONE_MACHINE.format(certificate["checkpoints_on_one_machine"]))
    lines += _not_run(clauses)
    for clause in clauses:
        if other_torch(clause):
            lines.append(f"Not applied: {clause['id']}: {other_torch(clause)}")
    lines += _weakened_cases(clauses)
    for clause in clauses:
        if clause.get("refused"):
            lines.append(_refusals(clause))
    if certificate["incomplete"]:
        lines.append(f"Incomplete: {certificate['incomplete']}")
    return lines


def _not_run(clauses: list[dict[str, Any]]) -> list[str]:
    ids_by_reason: dict[str, list[str]] = {}
    for clause in clauses:
        if clause["status"] == "not-run":
            ids_by_reason.setdefault(clause["reason"], []).append(clause["id"])
    lines = []
    for reason, ids in ids_by_reason.items():
        if len(ids) == 1:
            lines.append(f"Not run: {ids[0]}: {reason}")
        else:
            lines.append(f"Not run: {len(ids)} clauses: {reason}")
    return lines


def _refusals(clause: dict[str, Any]) -> str:
    """A clause that allows a refusal passes without the thing having been done."""
    if clause["refused"] < clause["cases"]:
        return f"Refused: {clause['refused']} of {clause['cases']} cases of {clause['id']}, as the clause allows"
    consequence = "the clause allows that"
    if clause["id"] == "trainer.reshard":
        consequence = "nothing was resharded"
    return f"Refused: all {counted(clause['cases'], 'case')} of {clause['id']}: {consequence}"


def _weakened_cases(clauses: list[dict[str, Any]]) -> list[str]:
    """Lines on the cases that compared nothing, were skipped, or ran without a feature."""
    totals: Counter[str] = Counter()
    rewritten_for: Counter[str] = Counter()
    not_tried = []
    for clause in clauses:
        if clause.get("not_tried"):
            not_tried.append(clause["not_tried"])
        if "compared" in clause:  # an older certificate has no such counts
            for key in ("cases", "inapplicable", "compared", "rewritten"):
                totals[key] += clause[key]
            rewritten_for.update(clause["rewritten_for"])
    total = totals["cases"] + totals["inapplicable"]

    lines = []
    if totals["compared"] < total:
        lines.append(
            f"Not compared: {total - totals['compared']} of {total} cases ({totals['inapplicable']} inapplicable, "
            f"{totals['cases'] - totals['compared']} that did not reach what their clause checks)"
        )
    if not_tried:
        lines.append(
            f"Not tried: {counted(sum(not_tried), 'further case')} of {counted(len(not_tried), 'clause')} "
            "that had hung, or whose failures took too many new processes"
        )
    if totals["rewritten"]:
        owners = ", ".join(f"{id} ({count})" for id, count in rewritten_for.most_common())
        lines.append(
            f"Rewritten: {totals['rewritten']} of {total} cases ran without a feature that the implementation lacks: "
            f"{owners}"
        )
    return lines


def shares(clause: dict[str, Any]) -> str:
    """Counts the cases that were not compared as written, as "2 rewritten, 1 refused". Empty if there are none."""
    counts = {
        "not compared": clause["cases"] - clause.get("compared", clause["cases"]),
        "inapplicable": clause["inapplicable"],
        "rewritten": clause.get("rewritten", 0),
        "refused": clause.get("refused", 0),
        "not tried": clause.get("not_tried", 0),
    }
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)
