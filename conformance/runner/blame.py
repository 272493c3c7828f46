"""Decides which clause a failing case counts against.

Every feature of a case has an *owner*, the clause that is about it (see `clauses/ownership.py`). A case mixes the
features of the clause that runs it, its *own*, with features *borrowed* from earlier clauses. If the implementation
cannot add a parameter group, every clause that borrows `AddGroup` would fail. Only `named.groups.add` should.

So when a case with borrowed features fails, `Blame.run` asks, in this order:

1. Is it a failure that an owner's pinned cases show too? Then remove a borrowed feature, and run the case again.
2. Otherwise remove features for as long as the case still fails. If one of the clause's own remains, or no feature
   at all, the clause fails.
3. Otherwise only borrowed features remain. The suspect is the strictest of their owners: the last in the catalogue.
   a. If the suspect fails cases of its own, it reports its own failure. Remove a feature, and run the case again.
   b. If it does not, nobody else would report this failure. Return it as an `OtherClauseFailure`, for the suspect.
   c. If the suspect's check cannot run this type of case, the clause that met the failure keeps it.

A feature is removed only after it was seen to fail in this run, and never because a file lists it as known.
The price: a second fault that needs a removed feature stays hidden until the first is fixed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from conformance import causes
from conformance.clauses import ownership
from conformance.clauses.case import Case
from conformance.clauses.clause import Clause
from conformance.clauses.ownership import OwnedFeature
from conformance.errors import Failure
from conformance.parts.catalogue import CLAUSES, strictness
from conformance.verdict.outcome import PassedCase, Trial

FeatureSet = frozenset[OwnedFeature]


class FailedTrial(NamedTuple):
    trial: Trial
    failure: Failure


@dataclass(frozen=True)
class OtherClauseFailure:
    """A failure that needs only borrowed features, and that `owner` does not meet in its own cases (step 3b)."""

    owner: str
    trial: Trial  # with only the features that the failure needs
    failure: Failure


class Blame:
    """Assigns failures to clauses. It remembers what it learns about each owner, so one serves a whole job.

    Args:
        try_variant: Runs a trial under a clause's check, and returns its failure or None.
        pinned_trials: Gives the pinned trials of a clause.
        all_trials: Gives the pinned and then the generated trials of a clause.
    """

    def __init__(
        self,
        try_variant: Callable[[Clause, Trial], Failure | None],
        pinned_trials: Callable[[Clause], Iterable[Trial]],
        all_trials: Callable[[Clause], Iterable[Trial]],
    ) -> None:
        self._try_variant = try_variant
        self._pinned_trials = pinned_trials
        self._all_trials = all_trials
        # How many reduced cases failed. The runner resets it for each case, and charges it to the failure budget.
        self.failed_variants = 0
        # Two caches, by the owner's id. Filling them does not count in `failed_variants`: they are filled only once,
        # so a clause's budget would depend on which clauses its job had run before.
        self._pinned_failures_by_owner: dict[str, dict[FeatureSet, str]] = {}
        self._fails_by_owner: dict[str, bool] = {}
        # The names of the causes that were found to need a feature of the current clause.
        self._own_causes: set[str] = set()

    def start_clause(self) -> None:
        """Forget what concerns the previous clause, so that a result does not depend on the order of clauses."""
        self._own_causes.clear()

    def run(
        self,
        judge: Callable[[Clause, Trial], Failure | PassedCase],
        clause: Clause,
        trial: Trial,
        broken: list[FeatureSet],
    ) -> tuple[Trial, Failure | PassedCase | OtherClauseFailure]:
        """Run a trial, and run it again without each borrowed feature that turns out to be broken.

        Args:
            judge: Runs a trial on the implementation.
            clause: The clause that is being checked.
            trial: One of its trials.
            broken: Sets of borrowed features that are known to fail together. This call adds to the list, so the
                clause's next trials avoid them from the start.

        Returns:
            The trial as it ran last, and its result. A `Failure` counts against `clause`. A `PassedCase` names in
            `lacking` the owners whose features were removed. If they could not be removed without losing all of
            the clause's own, it has compared nothing, and names the owner in `left_to`.
        """
        removed_owners: set[str] = set()
        while True:
            broken_here = _first_set_in(trial, broken)
            if broken_here is not None:
                owner = _strictest_owner(broken_here)
                reduced = _without_one_of(clause, trial, broken_here)
                if reduced is None:
                    return trial, PassedCase(compared=False, left_to=frozenset({owner}))
                removed_owners.add(owner)
                trial = reduced
                continue

            result = judge(clause, trial)
            if isinstance(result, PassedCase):
                return trial, replace(result, lacking=result.lacking | removed_owners)
            if ownership.owners(trial.case) <= {clause.id}:  # it borrows nothing
                return trial, result
            failed = FailedTrial(trial, result)

            # Step 1.
            explanations = self._explained_by_pinned_cases(clause, failed)
            if explanations:
                broken.extend(explanations)
                continue

            # Step 2.
            smallest = self._reduce_for_blame(clause, failed)
            needed = ownership.features(smallest.trial.case)
            if not needed or _own_features(clause, smallest.trial):
                return trial, result

            # Step 3.
            suspect = CLAUSES[_strictest_owner(needed)]
            if self._fails_own_cases(suspect):
                broken.append(needed)
                continue
            if type(smallest.trial.case) in map(type, suspect.pinned):
                return trial, OtherClauseFailure(suspect.id, smallest.trial, smallest.failure)
            return trial, result

    def _explained_by_pinned_cases(self, clause: Clause, failed: FailedTrial) -> list[FeatureSet]:
        """The sets of borrowed features that fail their owner's pinned cases, and that fail in this trial too."""
        features = ownership.features(failed.trial.case)
        cause = failed.failure.cause.name
        explanations = []
        for owner in sorted(ownership.owners(failed.trial.case)):
            if strictness(owner) >= strictness(clause.id):
                continue
            for failing_set, pinned_cause in self._pinned_failures(CLAUSES[owner]).items():
                if not failing_set <= features:
                    continue
                # An equal cause is proof enough, except "wrong value", which any two faults may share.
                same_cause = cause == pinned_cause and cause != causes.WRONG_VALUE.name
                if same_cause or self._still_fails_without(clause, failed, features - failing_set):
                    explanations.append(failing_set)
        return explanations

    def _pinned_failures(self, owner: Clause) -> dict[FeatureSet, str]:
        """For each failure of a clause's pinned cases, the features that it needs, and the name of its cause."""
        if owner.id in self._pinned_failures_by_owner:
            return self._pinned_failures_by_owner[owner.id]
        found = self._pinned_failures_by_owner[owner.id] = {}
        failed_variants = self.failed_variants
        pending = list(self._pinned_trials(owner))
        while pending:
            trial = pending.pop(0)
            if _first_set_in(trial, found) is not None:
                continue
            failure = self._try_variant(owner, trial)
            if failure is None:
                continue
            smallest = FailedTrial(trial, failure)
            if failure.kind != "hang":  # each attempt at a smaller case could wait for a timeout
                smallest = self._remove_unneeded_features(owner, smallest)
            needed = ownership.features(smallest.trial.case)
            if not needed:
                break  # even the plainest case fails, so no feature is at fault
            if _own_features(owner, smallest.trial):
                found[needed] = smallest.failure.cause.name
            else:
                # The fault lies in what the owner borrows in turn. Its own features are still to be tried.
                reduced = _without_one_of(owner, trial, needed)
                if reduced is not None:
                    pending.insert(0, reduced)
            if smallest.failure.kind == "hang":
                break
        self.failed_variants = failed_variants
        return found

    def _reduce_for_blame(self, clause: Clause, failed: FailedTrial) -> FailedTrial:
        """Remove features until it is clear whether the failure needs one of the clause's own."""
        without_own = self._still_fails_without(clause, failed, _own_features(clause, failed.trial))
        if without_own is not None:
            return self._remove_unneeded_features(clause, without_own)

        # It passes without the own features. That is no proof yet: removing a feature also removes those that depend
        # on it, and the fault may lie in one of these. The full search is skipped for a hang, which is slow, and for
        # a cause that it has already traced to this clause.
        cause = failed.failure.cause.name
        if cause in self._own_causes or failed.failure.kind == "hang":
            return failed
        smallest = self._remove_unneeded_features(clause, failed)
        if _own_features(clause, smallest.trial):
            self._own_causes.add(cause)
        return smallest

    def _remove_unneeded_features(self, clause: Clause, failed: FailedTrial) -> FailedTrial:
        """Bisect: remove a group of features at once, and if the failure goes too, try each half of the group.

        The strictest features are tried first, so where either of two would do, the earlier clause's remains.
        """
        groups = [_strictest_first(ownership.features(failed.trial.case))]
        while groups:
            remaining = ownership.features(failed.trial.case)
            group = [feature for feature in groups.pop() if feature in remaining]
            reduced = self._still_fails_without(clause, failed, frozenset(group))
            if reduced is not None:
                failed = reduced
            elif len(group) > 1:
                middle = len(group) // 2
                groups.append(group[middle:])
                groups.append(group[:middle])  # on top of the stack
        return failed

    def _still_fails_without(self, clause: Clause, failed: FailedTrial, features: FeatureSet) -> FailedTrial | None:
        """The trial without these features if it fails too, for whatever cause. Otherwise None."""
        trial = failed.trial
        reduced = ownership.without(trial.case, features)
        if reduced == trial.case:
            return failed
        if not ownership.owners(reduced) <= ownership.owners(trial.case):
            return None  # what stands in for a removed feature belongs to yet another clause
        for world_size in _world_sizes_to_try(clause, trial, reduced):
            variant = Trial(reduced.on(world_size), world_size)
            failure = self._try_variant(clause, variant)
            if failure is not None:
                self.failed_variants += 1
                return FailedTrial(variant, failure)
        return None

    def _fails_own_cases(self, owner: Clause) -> bool:
        """Whether any pinned or generated case of a clause fails because of the clause's own features."""
        if owner.id not in self._fails_by_owner:
            failed_variants = self.failed_variants
            trials = self._all_trials(owner)
            self._fails_by_owner[owner.id] = any(self._fails_for_own_features(owner, trial) for trial in trials)
            self.failed_variants = failed_variants
        return self._fails_by_owner[owner.id]

    def _fails_for_own_features(self, clause: Clause, trial: Trial) -> bool:
        failure = self._try_variant(clause, trial)
        if failure is None:
            return False
        failed = FailedTrial(trial, failure)
        if self._explained_by_pinned_cases(clause, failed):
            return False
        return self._still_fails_without(clause, failed, _own_features(clause, trial)) is None


def _own_features(clause: Clause, trial: Trial) -> FeatureSet:
    return frozenset(feature for feature in ownership.features(trial.case) if feature.owner == clause.id)


def _strictest_first(features: FeatureSet) -> list[OwnedFeature]:
    return sorted(features, key=lambda feature: (strictness(feature.owner), feature.name), reverse=True)


def _strictest_owner(features: FeatureSet) -> str:
    return _strictest_first(features)[0].owner


def _first_set_in(trial: Trial, feature_sets: Iterable[FeatureSet]) -> FeatureSet | None:
    """The first of the sets whose features the trial has all of."""
    for feature_set in feature_sets:
        if feature_set <= ownership.features(trial.case):
            return feature_set
    return None


def _without_one_of(clause: Clause, trial: Trial, broken: FeatureSet) -> Trial | None:
    """The features of `broken` fail together, so removing one is enough: the strictest that the clause can spare.

    Returns None if each removal would take all of the clause's own features with it, or bring in a new owner.
    """
    for feature in _strictest_first(broken):
        reduced = replace(trial, case=ownership.without(trial.case, {feature}))
        if _own_features(clause, reduced) and ownership.owners(reduced.case) <= ownership.owners(trial.case):
            return reduced
    return None


def _world_sizes_to_try(clause: Clause, trial: Trial, reduced: Case) -> list[int]:
    """The trial's own size, and each size that it resumed on and `reduced` does not: the fault may need that size."""
    sizes = [1]
    if clause.on_ranks or reduced.on_ranks:
        sizes = [trial.world_size]
    still_visited = reduced.stages(trial.world_size)
    for size in dict.fromkeys(trial.case.stages(trial.world_size)):
        if size not in still_visited:
            sizes.append(size)
    return sizes
