"""The four questions that a user has, in the order in which they matter."""

from collections import defaultdict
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
    """`state` is `found`, `none`, or `open` if nothing was found but some clause could not be checked to its end."""

    harm: str
    question: str
    text: str
    state: str
    groups: list[Group]


def answers(certificate: Certificate) -> list[Answer]:
    groups_by_harm = defaultdict(list)
    for group in groups(certificate):
        groups_by_harm[group.harm].append(group)
    return [_answer(certificate, harm, groups_by_harm[harm]) for harm in _QUESTIONS]


def _answer(certificate: Certificate, harm: str, found: list[Group]) -> Answer:
    question = _QUESTIONS[harm]
    if found:
        return Answer(harm, question, _what_was_found(harm, found), "found", found)

    unfinished = 0
    for clause in certificate["clauses"]:
        if clause["status"] == "not-run" or "failure" in clause:  # a failure hides what the case would show after it
            unfinished += 1
    if unfinished:
        text = f"Not seen, but {counted(unfinished, 'clause')} could not be checked to the end"
        return Answer(harm, question, text, "open", [])
    if certificate["incomplete"]:
        return Answer(harm, question, "Not seen, but the run is incomplete", "open", [])
    if certificate["narrowed"]:
        return Answer(harm, question, "None found in this narrowed run", "none", [])
    return Answer(harm, question, "None found", "none", [])


def _what_was_found(harm: str, found: list[Group]) -> str:
    ids = set()
    known = 0
    for group in found:
        ids.update(group.ids)
        if group.known:
            known += 1
    text = f"{counted(len(found), 'cause')} in {counted(len(ids), 'clause')}"
    if known:
        text += f", {known} known"
    if harm == causes.NOT_OFFERED:  # its question is not one for yes or no
        return text
    return f"Yes: {text}"


def lines(certificate: Certificate) -> list[str]:
    """Each question with its answer. Empty if nothing failed."""
    if not groups(certificate):
        return []
    return [f"{answer.question:<37} {answer.text}" for answer in answers(certificate)]
