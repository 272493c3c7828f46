"""Decides whether a failure is that of the clause that met it, or of a feature that the case only borrows.

Cases mix features, so a missing or faulty one would otherwise fail every clause. A feature is left out only once its
owner is seen to fail. A second fault that needs such a feature stays hidden until the first is mended.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from conformance import causes
from conformance.clauses import ownership
from conformance.clauses.clause import Clause
from conformance.clauses.ownership import Owned
from conformance.errors import Failure
from conformance.parts.catalogue import CLAUSES, strictness
from conformance.verdict.outcome import Evidence, Trial

Judge = Callable[[Clause, Trial], Failure | Evidence]
Culprits = frozenset[Owned]


@dataclass(frozen=True)
class Misplaced:
    """A failure that needs only earlier features, whose strictest `owner` does not meet it in its own cases."""

    owner: str
    trial: Trial
    failure: Failure


class Blame:
    """`attempt` tries a variant of a failure. `trials(clause)` are a clause's own, each with whether it is pinned."""

    def __init__(
        self,
        attempt: Callable[[Clause, Trial], Failure | None],
        trials: Callable[[Clause], Iterable[tuple[Trial, bool]]],
    ) -> None:
        self._attempt, self._trials = attempt, trials
        self.failed_variants = 0  # without those that concern another clause, which a runner tries only once
        self._alone: dict[str, dict[Culprits, str]] = {}
        self._guilty: dict[str, bool] = {}
        self._own_causes: set[str] = set()

    def begin(self) -> None:
        """For each clause, so that its result does not depend on those that this runner had before."""
        self._own_causes.clear()

    def run(
        self, judge: Judge, clause: Clause, trial: Trial, excused: list[Culprits]
    ) -> tuple[Trial, Failure | Evidence | Misplaced]:
        """The trial as it ran in the end, and what came of it.

        `excused` collects the combinations of features that fail other clauses, so that the next case goes without.
        """
        lacking: set[str] = set()
        while True:
            while culprits := next((one for one in excused if one <= ownership.features(trial.case)), None):
                if (plainer := _spared(clause, trial, culprits)) is None:
                    return trial, Evidence(False, frozenset({_strictest(culprits)}))
                lacking.add(_strictest(culprits))
                trial = plainer
            result = judge(clause, trial)
            if isinstance(result, Evidence):
                return trial, replace(result, lacking=result.lacking | lacking)
            if ownership.owners(trial.case) <= {clause.id}:
                return trial, result
            if known := self._known(clause, trial, result):
                excused += known
                continue
            least, failure = self._borrowed(clause, trial, result) or (trial, result)
            if not (culprits := ownership.features(least.case)) or _own(clause, least):
                return trial, result
            if not self._is_guilty(owner := _strictest(culprits)):
                runs_there = type(least.case) in map(type, CLAUSES[owner].pinned)
                return trial, Misplaced(owner, least, failure) if runs_there else result
            excused.append(culprits)

    def _known(self, clause: Clause, trial: Trial, failure: Failure) -> list[Culprits]:
        """The borrowed features that fail the pinned cases of their owners, and that are seen to fail here too."""
        features, cause = ownership.features(trial.case), failure.cause.name
        owners = sorted({one.owner for one in features if strictness(one.owner) < strictness(clause.id)})
        return [
            culprits
            for id in owners
            for culprits, their_cause in self._failing_alone(CLAUSES[id]).items()
            if culprits <= features
            and (
                cause == their_cause != causes.WRONG_VALUE.name  # one wrong value says nothing about another
                or self._failing_without(clause, trial, set(features - culprits), failure)
            )
        ]

    def _failing_alone(self, clause: Clause) -> dict[Culprits, str]:
        """Each with its cause."""
        if clause.id not in self._alone:
            found, before = self._alone.setdefault(clause.id, {}), self.failed_variants
            pending = [trial for trial, _ in itertools.takewhile(lambda pair: pair[1], self._trials(clause))]
            while pending:
                trial = pending.pop(0)
                if any(one <= ownership.features(trial.case) for one in found):
                    continue
                if not (failure := self._attempt(clause, trial)):
                    continue
                least, failure = (trial, failure) if failure.kind == "hang" else self._least(clause, trial, failure)
                if not (culprits := ownership.features(least.case)):
                    break
                if _own(clause, least):
                    found[culprits] = failure.cause.name
                elif plainer := _spared(clause, trial, culprits):
                    pending.insert(0, plainer)
                pending = [] if failure.kind == "hang" else pending
            self.failed_variants = before
        return self._alone[clause.id]

    def _borrowed(self, clause: Clause, trial: Trial, failure: Failure) -> tuple[Trial, Failure] | None:
        """The least of the trial that fails, unless that is known to need the clause's own features."""
        if plainer := self._failing_without(clause, trial, _own(clause, trial), failure):
            return self._least(clause, *plainer)
        if (cause := failure.cause.name) in self._own_causes or failure.kind == "hang":
            return None
        # An own feature may only be what allows a borrowed one. Then it lapses once the rest has gone.
        least = self._least(clause, trial, failure)
        if _own(clause, least[0]):
            self._own_causes.add(cause)
        return least

    def _least(self, clause: Clause, trial: Trial, failure: Failure) -> tuple[Trial, Failure]:
        """Drops features, the strictest first: by halves, since most of them do not matter."""
        pending = [sorted(ownership.features(trial.case), key=_order, reverse=True)]
        while pending:
            some = [one for one in pending.pop() if one in ownership.features(trial.case)]
            if plainer := self._failing_without(clause, trial, set(some), failure):
                trial, failure = plainer
            elif len(some) > 1:
                pending += [some[len(some) // 2 :], some[: len(some) // 2]]
        return trial, failure

    def _failing_without(
        self, clause: Clause, trial: Trial, features: set[Owned], failure: Failure
    ) -> tuple[Trial, Failure] | None:
        """A plainer trial that fails too. It is tried on each world size that this one visits, as any may matter."""
        if (plainer := ownership.without(trial.case, features)) == trial.case:
            return trial, failure
        if not ownership.owners(plainer) <= ownership.owners(trial.case):
            return None
        sizes = dict.fromkeys(trial.case.stages(trial.world_size))
        lost = [size for size in sizes if size not in plainer.stages(trial.world_size)]
        for size in (trial.world_size if clause.on_ranks or plainer.on_ranks else 1, *lost):
            if found := self._attempt(clause, variant := Trial(plainer.on(size), size)):
                self.failed_variants += 1
                return variant, found
        return None

    def _is_guilty(self, id: str) -> bool:
        if id not in self._guilty:
            clause, before = CLAUSES[id], self.failed_variants
            failing = ((one, found) for one, _ in self._trials(clause) if (found := self._attempt(clause, one)))
            self._guilty[id] = any(
                not self._known(clause, one, found) and not self._failing_without(clause, one, _own(clause, one), found)
                for one, found in failing
            )
            self.failed_variants = before
        return self._guilty[id]


def _own(clause: Clause, trial: Trial) -> set[Owned]:
    return {feature for feature in ownership.features(trial.case) if feature.owner == clause.id}


def _order(feature: Owned) -> tuple[int, str]:
    return strictness(feature.owner), feature.name


def _strictest(features: Culprits) -> str:
    return max(features, key=_order).owner


def _spared(clause: Clause, trial: Trial, culprits: Culprits) -> Trial | None:
    """The trial without the strictest of the culprits that the clause's own feature does not depend on."""
    for feature in sorted(culprits, key=_order, reverse=True):
        plainer = replace(trial, case=ownership.without(trial.case, {feature}))
        if _own(clause, plainer) and ownership.owners(plainer.case) <= ownership.owners(trial.case):
            return plainer
    return None
