"""What came of running one case, and one clause."""

from dataclasses import dataclass, field

from conformance.clauses.case import Case
from conformance.errors import Failure, Kind
from conformance.loading.sources import LoadedCode


@dataclass(frozen=True)
class Trial:
    """A case, and the number of ranks that it starts on. Its `repr` goes into the digest of its clause."""

    case: Case
    world_size: int


@dataclass(frozen=True)
class PassedCase:
    """What a case that did not fail has shown. All the sets but `sources` hold clause ids."""

    compared: bool  # whether it reached what its clause is about, and compared something there
    left_to: frozenset[str] = frozenset()  # the clauses whose faults kept it from that
    lacking: frozenset[str] = frozenset()  # the clauses whose features were removed from it
    sources: frozenset[LoadedCode] = frozenset()
    missed: frozenset[str] = frozenset()  # the clauses whose feature it has, but did not get to exercise
    refused: bool = False  # whether the implementation refused something that it may refuse
    refused_for: frozenset[str] = frozenset()  # the clauses whose feature was the only reason for a refusal
    calls: tuple[str, ...] = ()  # the transcript

    def merged_with(self, other: "PassedCase") -> "PassedCase":
        """Join two ranks or stages. One that compared is enough: some clauses concern only a rank that refuses."""
        return PassedCase(
            compared=self.compared or other.compared,
            left_to=self.left_to | other.left_to,
            lacking=self.lacking | other.lacking,
            sources=self.sources | other.sources,
            missed=self.missed | other.missed,
            refused=self.refused or other.refused,
            refused_for=self.refused_for | other.refused_for,
            calls=self.calls + other.calls,
        )


@dataclass
class Finding:
    """The failures of one clause that have one cause."""

    failure: Failure
    # The trials that show it in fresh processes, in order. There is one, unless the fault needs an earlier case.
    witness: list[Trial]
    cases: int = 1  # how many failed for this cause
    owner: str = ""  # the clause to blame, if that is not the one that met it


@dataclass
class Outcome:
    """The result of one clause. `clause_entry.py` copies most of its counts into the certificate."""

    id: str
    cases: int = 0
    cases_on_ranks: int = 0
    inapplicable: int = 0  # cases that plain PyTorch rejected; they are not in `cases`
    left_out: int = 0  # cases that need more ranks than the run has
    world_sizes: list[int] = field(default_factory=list)
    digest: str = ""  # of the trials that ran
    seconds: float = 0.0

    # The most severe finding, field by field, and then the others.
    failure: Failure | None = None
    witness: list[Trial] = field(default_factory=list)
    failing: int = 1
    further: list[Finding] = field(default_factory=list)
    first_kind: Kind | None = None  # of the failure that was met first

    not_tried: int = 0  # cases that were skipped after a failure
    not_run: str = ""  # why the clause could not be judged
    compared: int = 0
    left_to: dict[str, int] = field(default_factory=dict)  # cases that compared nothing, by the clause to blame
    rewritten: int = 0  # cases that ran without a broken feature of another clause
    rewritten_for: dict[str, int] = field(default_factory=dict)  # the same, by that clause
    refused: int = 0  # cases in which the implementation refused something, as it may
    refused_its_point: int = 0  # those in which it refused the clause's own feature, and nothing else
    rejection: str = ""  # why the last inapplicable case was rejected
    sources: frozenset[LoadedCode] = frozenset()  # all that the workers of its runner have loaded
    usage_error: str = ""  # why the implementation turned out to be unusable
    passed_on: list[Finding] = field(default_factory=list)  # the findings with another `owner`
    combinations: tuple[int, int] = (0, 0)  # of features: how many the compared cases covered, and had to cover

    @property
    def findings(self) -> list[Finding]:
        """The most severe first."""
        if self.failure is None:
            return []
        return [Finding(self.failure, self.witness, self.failing), *self.further]

    def set_findings(self, findings: list[Finding]) -> None:
        """`findings` are in the order in which they were met."""
        if not findings:
            return
        self.first_kind = findings[0].failure.kind
        most_severe, *self.further = sorted(findings, key=lambda finding: finding.failure.gravity)
        self.failure = most_severe.failure
        self.witness = most_severe.witness
        self.failing = most_severe.cases

    def adopt(self, finding: Finding) -> bool:
        """Add a finding that another clause passed on. Returns False if this one has that cause already."""
        for own in self.findings:
            if own.failure.cause.name == finding.failure.cause.name:
                return False
        first_kind = self.first_kind
        self.set_findings([*self.findings, finding])
        if first_kind is not None:
            self.first_kind = first_kind
        return True

    def count(self, trial: Trial, result: PassedCase | Failure) -> None:
        self.cases += 1
        if trial.world_size > 1:
            self.cases_on_ranks += 1
        self.world_sizes = sorted({*self.world_sizes, trial.world_size})
        if isinstance(result, Failure):
            self.compared += 1
            return

        if result.compared:
            self.compared += 1
        elif result.left_to:
            id = min(result.left_to)
            self.left_to[id] = self.left_to.get(id, 0) + 1
        if result.lacking:
            self.rewritten += 1
        for id in sorted(result.lacking):
            self.rewritten_for[id] = self.rewritten_for.get(id, 0) + 1
        if result.refused:
            self.refused += 1
        if self.id in result.refused_for:
            self.refused_its_point += 1
