"""What changed between two certificates."""

from typing import Any

from conformance.text import printable
from conformance.verdict.certificate import Certificate, failures

_FACTS = ("verdict", "level", "profile", "seed", "device", "backend", "world_sizes", "launcher", "parts", "narrowed")
_NESTED = ("implementation", "versions", "distributions", "hardware")


def _facts(certificate: Certificate) -> dict[str, Any]:
    facts = {name: certificate.get(name) for name in _FACTS}
    for group in _NESTED:
        for key, value in certificate.get(group, {}).items():
            facts[f"{group}.{key}"] = value
    return facts


def _state(clause: dict[str, Any] | None) -> str:
    if clause is None:
        return "absent"
    if "failure" in clause:
        return f"{clause['status']} ({clause['failure']['kind']})"
    if clause.get("stale"):
        return f"{clause['status']} (stale entry)"
    return clause["status"]


def _causes(clause: dict[str, Any]) -> list[str]:
    return sorted(failure["cause"] for failure in failures(clause) if "cause" in failure)


def changes(before: Certificate, after: Certificate) -> list[str]:
    """One line for each difference. Timings are not compared."""
    lines = []
    old_facts = _facts(before)
    new_facts = _facts(after)
    for name in old_facts | new_facts:
        if old_facts.get(name) != new_facts.get(name):
            lines.append(f"{name}: {old_facts.get(name)} -> {new_facts.get(name)}")
    old_clauses = _by_id(before)
    new_clauses = _by_id(after)
    for id in old_clauses | new_clauses:
        for change in _clause_changes(old_clauses.get(id), new_clauses.get(id)):
            lines.append(f"{id}: {change}")
    return list(map(printable, lines))


def _by_id(certificate: Certificate) -> dict[str, dict[str, Any]]:
    return {clause["id"]: clause for clause in certificate["clauses"]}


def _clause_changes(old: dict[str, Any] | None, new: dict[str, Any] | None) -> list[str]:
    """Only the most important kind of change is given."""
    message = ""
    if new is not None and "failure" in new:
        message = new["failure"]["message"].partition("\n")[0]
    if old is None or new is None or _state(old) != _state(new):
        change = f"{_state(old)} -> {_state(new)}"
        if message:
            change += f": {message}"
        return [change]
    if _causes(old) and _causes(new) and _causes(old) != _causes(new):
        return [f"causes {_causes(old)} -> {_causes(new)}"]
    if message and old["failure"]["message"] != new["failure"]["message"]:
        return [f"fails differently: {message}"]
    if old["cases"] != new["cases"]:
        return [f"{old['cases']} -> {new['cases']} cases"]
    counts = []
    for key in ("compared", "rewritten", "refused"):
        if key in old and key in new and old[key] != new[key]:
            counts.append(f"{old[key]} -> {new[key]} cases {key}")
    return counts
