"""Decides whether a failure is that of the clause that met it, or of a feature that the case only borrows.

Cases mix features, so a missing or faulty one would otherwise fail every clause. No fault escapes this way: a failure
is passed on only to a clause that is seen to fail for its own feature.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from .. import ownership
from ..clause import REGISTERED, Clause
from ..errors import Failure
from ..ownership import Owned
from .outcome import Evidence, Trial

Judge = Callable[[Clause, Trial], Failure | Evidence]


class Blame:
    """`fails(clause, trial)` tries a variant of a failure. `trials(clause)` are those that a run gives a clause."""

    def __init__(self, fails: Callable[[Clause, Trial], bool], trials: Callable[[Clause], Iterable[Trial]]) -> None:
        self._try, self._trials = fails, trials
        self.failed_variants = 0  # without those that decide another clause's guilt, which a runner tries only once
        self._guilty: dict[str, bool] = {}

    def run(
        self, judge: Judge, clause: Clause, trial: Trial, excused: list[frozenset[Owned]]
    ) -> tuple[Trial, Failure | Evidence]:
        """The trial as it ran in the end, and what came of it.

        `excused` collects the combinations of features that fail other clauses, so that the next case goes without.
        """
        lacking: set[str] = set()
        while True:
            for culprits in excused:
                if culprits <= ownership.features(trial.case):
                    if (plainer := _spared(clause, trial, culprits)) is None:
                        return trial, Evidence(False, frozenset({max(culprits, key=_strictness).owner}))
                    lacking.add(plainer[0].owner)
                    trial = plainer[1]
            result = judge(clause, trial)
            if isinstance(result, Evidence):
                return trial, replace(result, lacking=result.lacking | lacking)
            if not (culprits := self._others(clause, trial)):
                return trial, result
            excused.append(culprits)

    def _fails(self, clause: Clause, trial: Trial) -> bool:
        self.failed_variants += (failed := self._try(clause, trial))
        return failed

    def _others(self, clause: Clause, trial: Trial) -> frozenset[Owned]:
        """The least features with which the trial fails, if they are of other clauses, of which the last fails."""
        if not ownership.features(trial.case):
            return frozenset()
        if not (plainer := self._failing_without(clause, trial, _own(clause, trial))):
            return frozenset()
        trial = plainer
        for feature in sorted(ownership.features(trial.case), key=_strictness, reverse=True):
            trial = self._failing_without(clause, trial, {feature}) or trial
        culprits = ownership.features(trial.case)
        return culprits if culprits and self._is_guilty(max(culprits, key=_strictness).owner) else frozenset()

    def _failing_without(self, clause: Clause, trial: Trial, features: set[Owned]) -> Trial | None:
        """A plainer trial that fails too. It is tried on each world size that this one visits, as any may matter."""
        if (plainer := ownership.without(trial.case, features)) == trial.case:
            return trial
        sizes = dict.fromkeys(trial.case.stages(trial.world_size))
        lost = [size for size in sizes if size not in plainer.stages(trial.world_size)]
        variants = (Trial(plainer.on(size), size) for size in (trial.world_size, *lost))
        return next((variant for variant in variants if self._fails(clause, variant)), None)

    def _is_guilty(self, id: str) -> bool:
        if id not in self._guilty:
            clause, before = REGISTERED[id], self.failed_variants
            failing = (trial for trial in self._trials(clause) if self._fails(clause, trial))
            self._guilty[id] = any(not self._failing_without(clause, one, _own(clause, one)) for one in failing)
            self.failed_variants = before
        return self._guilty[id]


def _own(clause: Clause, trial: Trial) -> set[Owned]:
    return {feature for feature in ownership.features(trial.case) if feature.owner == clause.id}


def _without(trial: Trial, features: set[Owned]) -> Trial:
    return replace(trial, case=ownership.without(trial.case, features))


def _strictness(feature: Owned) -> tuple[int, str]:
    return list(REGISTERED).index(feature.owner), feature.name


def _spared(clause: Clause, trial: Trial, culprits: frozenset[Owned]) -> tuple[Owned, Trial] | None:
    """The trial without the strictest of the culprits that the clause's own feature does not depend on."""
    for feature in sorted(culprits, key=_strictness, reverse=True):
        if _own(clause, plainer := _without(trial, {feature})):
            return feature, plainer
    return None
