"""What changed between two certificates."""

from typing import Any

from conformance.text import printable
from conformance.verdict.certificate import Certificate, failures

_FACTS = ("verdict", "level", "profile", "seed", "device", "backend", "world_sizes", "launcher", "parts", "narrowed")
_NESTED = ("implementation", "versions", "distributions", "hardware")


def _facts(certificate: Certificate) -> dict[str, Any]:
    nested = {f"{group}.{key}": value for group in _NESTED for key, value in certificate.get(group, {}).items()}
    return {name: certificate.get(name) for name in _FACTS} | nested


def _state(clause: dict[str, Any] | None) -> str:
    if clause is None:
        return "absent"
    remark = clause["failure"]["kind"] if "failure" in clause else "stale entry" if clause.get("stale") else ""
    return f"{clause['status']} ({remark})" if remark else str(clause["status"])


def _causes(clause: dict[str, Any]) -> list[str]:
    return sorted(failure["cause"] for failure in failures(clause) if "cause" in failure)


def changes(before: Certificate, after: Certificate) -> list[str]:
    """One line for each difference. Times are none."""
    old, new = _facts(before), _facts(after)
    lines = [f"{name}: {old.get(name)} -> {new.get(name)}" for name in old | new if old.get(name) != new.get(name)]
    old, new = ({clause["id"]: clause for clause in one["clauses"]} for one in (before, after))
    for id in old | new:
        was, now = old.get(id), new.get(id)
        message = now["failure"]["message"].partition("\n")[0] if now and "failure" in now else ""
        if was is None or now is None or _state(was) != _state(now):
            lines.append(f"{id}: {_state(was)} -> {_state(now)}{message and ': '}{message}")
        elif _causes(was) and _causes(now) and _causes(was) != _causes(now):
            lines.append(f"{id}: causes {_causes(was)} -> {_causes(now)}")
        elif message and was["failure"]["message"] != now["failure"]["message"]:
            lines.append(f"{id}: fails differently: {message}")
        elif was["cases"] != now["cases"]:
            lines.append(f"{id}: {was['cases']} -> {now['cases']} cases")
        else:
            changed = [
                key
                for key in ("compared", "rewritten", "refused")
                if key in was and key in now and was[key] != now[key]
            ]
            lines += [f"{id}: {was[key]} -> {now[key]} cases {key}" for key in changed]
    return [printable(line) for line in lines]
