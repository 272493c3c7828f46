"""What came of running one clause."""

from dataclasses import dataclass, field, replace

from conformance.clauses.case import Case
from conformance.errors import Failure, Kind
from conformance.loading.sources import Trace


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
    missed: frozenset[str] = frozenset()  # the clauses whose point it did not reach
    refused: bool = False
    refused_for: frozenset[str] = frozenset()  # the clauses whose feature was the only reason for a refusal
    calls: tuple[str, ...] = ()

    def __or__(self, other: "Evidence") -> "Evidence":
        """Of two ranks or stages. One that compared is enough, since some clauses concern only a rank that refuses."""
        joined = {name: value | vars(other)[name] for name, value in vars(self).items() if name != "calls"}
        return replace(self, **joined, calls=self.calls + other.calls)


@dataclass
class Finding:
    """One cause. `witness` is what shows it in fresh processes: one trial, unless the fault needs a history."""

    failure: Failure
    witness: list[Trial]
    cases: int = 1
    owner: str = ""  # the clause to blame, if that is not the one that met it


@dataclass
class Outcome:
    """`failure`, `witness` and `failing` are those of the gravest finding, and `further` are the other findings."""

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
    failing: int = 1
    further: list[Finding] = field(default_factory=list)
    first_kind: Kind | None = None  # of the failure that was met first
    not_tried: int = 0  # cases that were passed over after a failure
    not_run: str = ""  # why it could not be judged
    compared: int = 0
    left_to: dict[str, int] = field(default_factory=dict)  # cases that compared nothing, by the clause to blame
    rewritten: int = 0
    rewritten_for: dict[str, int] = field(default_factory=dict)
    refused: int = 0  # cases in which the implementation refused something, as it may
    refused_its_point: int = 0  # those in which that was the clause's own feature, and nothing else
    rejection: str = ""  # why the last inapplicable case was so
    sources: frozenset[Trace] = frozenset()  # all that the workers of its runner have loaded
    refusal: str = ""  # why the implementation turned out to be unusable
    passed_on: list[Finding] = field(default_factory=list)  # those with another `owner`
    combinations: tuple[int, int] = (0, 0)  # of features: how many met in a case that was compared, and were due to

    @property
    def findings(self) -> list[Finding]:
        return [Finding(self.failure, self.witness, self.failing), *self.further] if self.failure else []

    def conclude(self, findings: list[Finding]) -> None:
        """`findings` are in the order in which they were met."""
        if findings:
            self.first_kind = findings[0].failure.kind
            gravest, *self.further = sorted(findings, key=lambda finding: finding.failure.gravity)
            self.failure, self.witness, self.failing = gravest.failure, gravest.witness, gravest.cases

    def adopt(self, finding: Finding) -> bool:
        """Take over what another clause met, unless this one has that cause already."""
        if any(own.failure.cause.name == finding.failure.cause.name for own in self.findings):
            return False
        first_kind = self.first_kind
        self.conclude([*self.findings, finding])
        self.first_kind = first_kind or self.first_kind
        return True

    def count(self, trial: Trial, result: Evidence | Failure) -> None:
        self.cases += 1
        self.cases_on_ranks += trial.world_size > 1
        self.world_sizes = sorted({*self.world_sizes, trial.world_size})
        evidence = result if isinstance(result, Evidence) else Evidence(compared=True)
        self.compared += evidence.compared
        self.rewritten += bool(evidence.lacking)
        self.refused += evidence.refused
        self.refused_its_point += self.id in evidence.refused_for
        for id in sorted(evidence.lacking):
            self.rewritten_for[id] = self.rewritten_for.get(id, 0) + 1
        if evidence.left_to and not evidence.compared:
            id = min(evidence.left_to)
            self.left_to[id] = self.left_to.get(id, 0) + 1
