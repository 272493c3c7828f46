"""What came of running one clause."""

from dataclasses import dataclass, field

from ..case import Case
from ..errors import Failure
from ..sources import Trace


@dataclass(frozen=True)
class Trial:
    case: Case
    world_size: int


@dataclass(frozen=True)
class Evidence:
    """What a case that did not fail showed. `lacking` are the clauses whose features were taken out of it."""

    compared: bool
    left_to: frozenset[str] = frozenset()
    lacking: frozenset[str] = frozenset()
    sources: frozenset[Trace] = frozenset()

    def __or__(self, other: "Evidence") -> "Evidence":
        """Of two ranks. One that compared is enough, since some clauses concern only the rank that refuses."""
        return Evidence(*(value | vars(other)[name] for name, value in vars(self).items()))


@dataclass
class Outcome:
    """`witness` is what shows the failure in fresh processes: one trial, unless the fault needs a history."""

    id: str
    cases: int = 0
    cases_on_ranks: int = 0
    inapplicable: int = 0
    left_out: int = 0
    world_sizes: list[int] = field(default_factory=list)
    digest: str = ""
    seconds: float = 0.0
    failure: Failure | None = None
    witness: list[Trial] = field(default_factory=list)
    not_run: str = ""  # why it could not be judged
    compared: int = 0
    left_to: dict[str, int] = field(default_factory=dict)  # cases that compared nothing, by the clause to blame
    rewritten: int = 0
    rewritten_for: dict[str, int] = field(default_factory=dict)
    rejection: str = ""  # why the last inapplicable case was so
    sources: frozenset[Trace] = frozenset()  # all that the workers of its runner have loaded
    refusal: str = ""  # why the implementation turned out to be unusable

    def count(self, evidence: Evidence) -> None:
        self.compared += evidence.compared
        self.rewritten += bool(evidence.lacking)
        for id in sorted(evidence.lacking):
            self.rewritten_for[id] = self.rewritten_for.get(id, 0) + 1
        if evidence.left_to and not evidence.compared:
            id = min(evidence.left_to)
            self.left_to[id] = self.left_to.get(id, 0) + 1
