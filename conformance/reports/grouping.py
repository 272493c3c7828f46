"""The failures of a certificate by cause, so that many clauses that fail for one are shown as that one."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from conformance import causes
from conformance.verdict.certificate import Certificate, failures

_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d[\d.,]*(e[-+]?\d+)?")
_MANY = 3

Member = tuple[dict[str, Any], dict[str, Any]]  # a clause, and one of its failures


@dataclass(frozen=True)
class Group:
    """The first member stands for all."""

    members: list[Member]

    @property
    def clause(self) -> dict[str, Any]:
        return self.members[0][0]

    @property
    def failure(self) -> dict[str, Any]:
        return self.members[0][1]

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys(clause["id"] for clause, _ in self.members))

    @property
    def harm(self) -> str:
        return _harm(self.members[0])

    @property
    def known(self) -> bool:
        return all(failure.get("excused", clause["status"] != "failed") for clause, failure in self.members)


def groups(
    certificate: Certificate, chosen: Callable[[dict[str, Any]], list[dict[str, Any]]] = failures
) -> list[Group]:
    """By harm, the gravest first, and then the largest. `chosen` gives the failures of a clause that count."""
    members = [(clause, failure) for clause in certificate["clauses"] for failure in chosen(clause)]
    found = [Group(some) for alike in _by(_likeness, members) for some in _of_one_cause(alike)]
    return sorted(found, key=lambda group: (causes.HARMS.index(group.harm), group.known, -len(group.members)))


def _by(key: Callable[[Member], Hashable], members: list[Member]) -> list[list[Member]]:
    found: dict[Hashable, list[Member]] = {}
    for member in members:
        found.setdefault(key(member), []).append(member)
    return list(found.values())


def _of_one_cause(alike: list[Member]) -> list[list[Member]]:
    """Wrong numbers read alike whatever their cause. They are one if they are equal, or a core clause has them too."""
    inherited = len(alike) >= _MANY and any(clause["level"] == "core" for clause, _ in alike)
    if alike[0][1]["kind"] != "mismatch" or inherited:
        return [alike]
    return _by(lambda member: member[1]["message"], alike)


def _likeness(member: Member) -> Hashable:
    clause, failure = member
    message, origin = failure["message"], failure.get("origin", "")
    words = "KeyError" if message.startswith("KeyError") else _NUMBER.sub("#", message)
    if failure["kind"] in ("hang", "crash"):
        return words, next((line for line in failure["details"].splitlines() if ".py" in line), clause["id"])
    return _harm(member), words if origin or failure["kind"] == "mismatch" else message, origin


def _harm(member: Member) -> str:
    clause, failure = member
    if "harm" in failure:
        return failure["harm"]
    # A certificate of the first release has only the kind of failure, and its clause.
    if failure["kind"] != "mismatch":
        return causes.RAISES
    return causes.LOST_STATE if clause["id"].startswith(("named.load.", "named.shards.")) else causes.WRONG_NUMBERS
