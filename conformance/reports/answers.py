"""The four questions that a user has, in the order in which they matter."""

from dataclasses import dataclass

from conformance import causes
from conformance.verdict.certificate import Certificate

from .grouping import Group, groups
from .wording import counted

_QUESTIONS = {
    causes.WRONG_NUMBERS: "Does it give wrong numbers silently?",
    causes.LOST_STATE: "Does it lose state?",
    causes.RAISES: "Does it raise?",
    causes.NOT_OFFERED: "What does it merely not offer?",
}


@dataclass(frozen=True)
class Answer:
    """`mood` is `found`, `none`, or `open` if nothing was found and something could not be looked at."""

    harm: str
    question: str
    words: str
    mood: str
    groups: list[Group]


def answers(certificate: Certificate) -> list[Answer]:
    everything = groups(certificate)
    return [_answer(certificate, harm, [one for one in everything if one.harm == harm]) for harm in _QUESTIONS]


def _answer(certificate: Certificate, harm: str, found: list[Group]) -> Answer:
    if found:
        clauses = len({id for group in found for id in group.ids})
        known = sum(group.known for group in found)
        words = f"{counted(len(found), 'cause')} in {counted(clauses, 'clause')}{f', {known} known' if known else ''}"
        return Answer(harm, _QUESTIONS[harm], words if harm == causes.NOT_OFFERED else f"Yes: {words}", "found", found)
    # Where a case fails, what it would have shown afterwards is not seen.
    unseen = sum(clause["status"] == "not-run" or "failure" in clause for clause in certificate["clauses"])
    if unseen or certificate["incomplete"]:
        why = f"{counted(unseen, 'clause')} could not be checked to the end" if unseen else "the run is incomplete"
        return Answer(harm, _QUESTIONS[harm], f"Not seen, but {why}", "open", [])
    return Answer(
        harm, _QUESTIONS[harm], f"None found{' in this narrowed run' * bool(certificate['narrowed'])}", "none", []
    )


def lines(certificate: Certificate) -> list[str]:
    """For a run in which something failed."""
    found = answers(certificate)
    return [f"{one.question:<37} {one.words}" for one in found] if any(one.groups for one in found) else []
