"""Groups the failures of a certificate by cause, so that a fault which fails many clauses is shown once."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from conformance import causes
from conformance.verdict.certificate import Certificate, failures

_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d[\d.,]*(e[-+]?\d+)?")
_MANY = 3


class Member(NamedTuple):
    """The entry of a clause, and one of its failures."""

    clause: dict[str, Any]
    failure: dict[str, Any]


@dataclass(frozen=True)
class Group:
    """Failures that have one cause. Reports show the first member in full."""

    members: list[Member]

    @property
    def clause(self) -> dict[str, Any]:
        return self.members[0].clause

    @property
    def failure(self) -> dict[str, Any]:
        return self.members[0].failure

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
    """Ordered by harm, then new before known, then by size. `chosen` gives the failures of a clause that count."""
    members = []
    for clause in certificate["clauses"]:
        for failure in chosen(clause):
            members.append(Member(clause, failure))
    found = []
    for similar in _partition(members, _similarity_key):
        for same_cause in _split_mismatches(similar):
            found.append(Group(same_cause))
    return sorted(found, key=lambda group: (causes.HARMS.index(group.harm), group.known, -len(group.members)))


def _partition(members: list[Member], key: Callable[[Member], Hashable]) -> list[list[Member]]:
    found: dict[Hashable, list[Member]] = {}
    for member in members:
        found.setdefault(key(member), []).append(member)
    return list(found.values())


def _split_mismatches(similar: list[Member]) -> list[list[Member]]:
    """Mismatches read alike whatever their cause, so they stay together only if their numbers are equal too.

    The exception is many of them, with one in a core clause: the others most likely inherit that fault.
    """
    if similar[0].failure["kind"] != "mismatch":
        return [similar]
    if len(similar) >= _MANY and any(member.clause["level"] == "core" for member in similar):
        return [similar]
    return _partition(similar, lambda member: member.failure["message"])


def _similarity_key(member: Member) -> Hashable:
    """Equal for failures that differ only in what varies with the case: numbers, and the key of a `KeyError`."""
    clause, failure = member
    pattern = _NUMBER.sub("#", failure["message"])
    if failure["message"].startswith("KeyError"):
        pattern = "KeyError"
    if failure["kind"] in ("hang", "crash"):
        for line in failure["details"].splitlines():
            if ".py" in line:  # the innermost frame
                return pattern, line
        return pattern, clause["id"]
    origin = failure.get("origin", "")
    if origin or failure["kind"] == "mismatch":
        return _harm(member), pattern, origin
    return _harm(member), failure["message"], origin


def _harm(member: Member) -> str:
    clause, failure = member
    if "harm" in failure:
        return failure["harm"]
    # A certificate of the first release has only the kind of failure, and its clause.
    if failure["kind"] != "mismatch":
        return causes.RAISES
    if clause["id"].startswith(("named.load.", "named.shards.")):
        return causes.LOST_STATE
    return causes.WRONG_NUMBERS
