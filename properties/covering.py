"""Chooses cases so that the values of a part's features meet by construction: every valid pair, or every triple."""

import inspect
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import covertable

from conformance.case import Case
from conformance.clause import REGISTERED

Row = dict[str, Any]

_LEAST_ROWS = 14  # the first rows hold most pairs of other features, and so bring them together with the clause's own


@dataclass(frozen=True)
class Feature:
    """The first value is the plain one, which a clause gets that does not draw the feature.

    A clause draws its own features and those of the clauses before it. So two features meet in the later one's cases.
    """

    owner: str
    values: Sequence[Any]


@dataclass(frozen=True)
class Design:
    """A constraint is a function whose parameters are named after features. `build` draws the details of a row."""

    features: Mapping[str, Feature]
    constraints: Sequence[Callable[..., bool]]
    build: Callable[[Row, random.Random], Case]

    def cases(self, clause_id: str, strength: int, seed: int) -> Iterator[Case]:
        salt = f"{seed} {clause_id}"
        details = random.Random(salt)
        return (self.build(row, details) for row in Table(self, clause_id).needed_rows(strength, salt))


class Table:
    """The rows that one clause may get. In each, some feature of its own has another value than the plain one."""

    def __init__(self, design: Design, clause_id: str) -> None:
        place = list(REGISTERED).index
        self.values = {
            name: feature.values if place(feature.owner) <= place(clause_id) else feature.values[:1]
            for name, feature in design.features.items()
        }
        rules = [_Rule(tuple(inspect.signature(holds).parameters), holds) for holds in design.constraints]
        self._own = own = tuple(name for name, feature in design.features.items() if feature.owner == clause_id)
        if any(len(values) > 1 for name, values in self.values.items() if name not in own):  # or it is the first clause
            rules.append(_Rule(own, lambda *chosen: list(chosen) != [self.values[name][0] for name in own]))
        self._clusters = _clusters(rules)
        self._solvable = cache(self._solve)

    def rows(self, strength: int, salt: str) -> Iterator[Row]:
        drawn = {name: list(range(len(values))) for name, values in self.values.items() if len(values) > 1}
        # One condition on the partial row. Given the rules themselves, the library would take ten times as long.
        condition = {"operator": "fn", "requires": [], "evaluate": lambda row: None if self.completes(row) else False}
        for row in covertable.make(drawn, strength=min(strength, len(drawn)), salt=salt, constraints=[condition]):
            yield {name: values[row.get(name, 0)] for name, values in self.values.items()}

    def needed_rows(self, strength: int, salt: str) -> Iterator[Row]:
        """Without the late rows that add only combinations of other clauses' features, which those clauses cover."""
        seen: set[tuple[tuple[str, Any], ...]] = set()
        for number, row in enumerate(self.rows(strength, salt)):
            met = {one for one in itertools.combinations(row.items(), strength) if any(n in self._own for n, _ in one)}
            if number < _LEAST_ROWS ** (strength - 1) or not met <= seen:
                yield row
            seen |= met

    def completes(self, chosen: Mapping[str, int]) -> bool:
        """Whether a valid row has these values, which go by their index."""
        return all(self._solvable(at, tuple(map(chosen.get, names))) for at, (names, _) in enumerate(self._clusters))

    def _solve(self, cluster: int, indices: tuple[int | None, ...]) -> bool:
        names, rules = self._clusters[cluster]
        row = {name: self.values[name][index] for name, index in zip(names, indices, strict=True) if index is not None}
        if not all(rule.holds(*map(row.get, rule.names)) for rule in rules if all(name in row for name in rule.names)):
            return False
        if None not in indices:
            return True
        at = indices.index(None)
        choices = range(len(self.values[names[at]]))
        return any(self._solvable(cluster, (*indices[:at], index, *indices[at + 1 :])) for index in choices)


class _Rule(NamedTuple):
    names: tuple[str, ...]
    holds: Callable[..., bool]


def _clusters(rules: list[_Rule]) -> list[tuple[list[str], list[_Rule]]]:
    """Rules that share no feature can be solved apart. Features that many rules name come first, to fail early."""
    groups: list[list[_Rule]] = []
    for rule in rules:
        touching = [group for group in groups if any(set(rule.names) & set(other.names) for other in group)]
        groups = [group for group in groups if group not in touching] + [[*itertools.chain(*touching), rule]]
    counts = (Counter(name for rule in group for name in rule.names) for group in groups)
    return [([name for name, _ in count.most_common()], group) for count, group in zip(counts, groups, strict=True)]
