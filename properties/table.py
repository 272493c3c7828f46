"""The valid rows of a design, and the combinations of features that are due in each clause.

A clause draws its own features and those of the clauses before it. So two features meet in the later one's cases, or in
those of the first clause that has all that they need. A core clause never meets a strict feature.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from conformance.clauses.case import Case
from conformance.parts.catalogue import strictness

from .design import Among, Design, Row

Item = tuple[int, int]  # a feature and one of its values, by their indices
Choice = list[int]  # a value for each feature


class Combination(NamedTuple):
    """`bits` are those of `Table.bits` that a case must have. With `order`, two operations must come in that order."""

    bits: int
    items: tuple[Item, ...]
    order: tuple[str, ...] = ()


class Table:
    """Only the features of the `chosen` clauses and of the base are drawn. Others serve where these need them."""

    def __init__(self, design: Design, chosen: Collection[str], strength: int) -> None:
        self.design, self.strength, declared = design, strength, design.declared()
        self.names, self.features = list(declared), list(declared.values())
        self.places = [strictness(feature.owner) for feature in self.features]
        self.first_place = min(self.places)
        self.drawn = [at for at, one in enumerate(self.features) if one.owner in (*chosen, *design.base)]
        self.costly = {
            (at, len(one.values) - 1 - back) for at, one in enumerate(self.features) for back in range(one.costly)
        }
        self._members = [[v.members if isinstance(v, Among) else (v,) for v in one.values] for one in self.features]
        self._rules: list[list[Any]] = [[] for _ in self.names]
        for rule in design.rules():
            indices = [self.names.index(name) for name in rule.names]
            entry = (indices, itemgetter(*indices), rule.holds, {})  # type: ignore[var-annotated]
            for index in indices:
                self._rules[index].append(entry)
        self._bit: dict[Any, int] = defaultdict(lambda: 1 << len(self._bit))
        self._readings: dict[str, list[tuple[Any, int, str]]] = defaultdict(list)
        for at, feature in enumerate(self.features):
            for index, members in enumerate(self._members[at]):
                self._readings[feature.path] += [(one, self._bit[at, index], feature.owner) for one in members]
        self._due: dict[int, list[Combination]] | None = None

    def due(self, clause_id: str) -> list[Combination]:
        if self._due is None:
            self._due = defaultdict(list)
            for combination in itertools.chain(self._combinations(), self._orders()):
                self._due[self._place_of(combination.items)].append(combination)
        return self._due[strictness(clause_id)]

    def bits(self, case: Case, missed: Collection[str] = ()) -> int:
        """The values and orders in a finished case, but for those of the clauses whose point it `missed`."""
        found = 0
        for path, value in self.design.facts(case):
            for member, bit, owner in self._readings.get(path, ()):
                if member == value and type(member) is type(value) and owner not in missed:
                    found |= bit
        kinds = [type(op).__name__ for op in getattr(case, "ops", ())]
        return found | sum(self._bit[pair] for pair in set(itertools.combinations(kinds, 2)) if pair in self._bit)

    def describe(self, combination: Combination) -> str:
        values = (f"{self.names[at]}={self._members[at][index][0]!r}" for at, index in combination.items)
        return " before ".join(combination.order) or ", ".join(values)

    def row(self, choice: Choice, details: random.Random) -> Row:
        return {name: details.choice(self._members[at][choice[at]]) for at, name in enumerate(self.names)}

    def combination(self, items: tuple[Item, ...]) -> Combination:
        return Combination(sum(map(self._bit.__getitem__, items)), items)

    def item(self, name: str, value: Any) -> Item:
        at = self.names.index(name)
        return at, next(index for index, members in enumerate(self._members[at]) if value in members)

    def extend(
        self,
        choice: Choice,
        fixed: Collection[int],
        items: Collection[Item],
        place: int,
        details: random.Random | None = None,
    ) -> Choice | None:
        """A valid choice with these items, if one keeps the `fixed` features and needs no later clause."""
        changed = list(choice)
        for at, index in items:
            if at in fixed and choice[at] != index:
                return None
            changed[at] = index
        touched = [at for at, index in items if choice[at] != index]
        return changed if self._repair(changed, {*fixed, *(at for at, _ in items)}, touched, place, details) else None

    def _repair(self, choice: Choice, fixed: set[int], touched: list[int], place: int, details: Any) -> bool:
        """One of the features of a broken rule must change, so trying each of them misses no solution."""
        if (broken := self._broken(choice, touched)) is None:
            return True
        fixed = set(fixed)
        for at in broken:
            if at not in fixed and self.places[at] <= place:
                fixed.add(at)
                before = choice[at]
                others = [index for index in range(len(self._members[at])) if index != before]
                for index in details.sample(others, len(others)) if details else others:
                    choice[at] = index
                    if self._repair(choice, fixed, [at, *touched], place, details):
                        return True
                choice[at] = before
        return False

    def _broken(self, choice: Choice, touched: list[int]) -> list[int] | None:
        for at in touched:
            for indices, pick, holds, answers in self._rules[at]:
                if (answer := answers.get(key := pick(choice))) is None:
                    answer = answers[key] = bool(holds(*(self._members[one][choice[one]][0] for one in indices)))
                if not answer:
                    return indices
        return None

    def _combinations(self) -> Iterator[Combination]:
        counts_plain = [
            bool(values[0][0]) and place == self.first_place
            for values, place in zip(self._members, self.places, strict=True)
        ]
        values = {at: range(not counts_plain[at], len(self._members[at])) for at in self.drawn}
        for size in range(1, self.strength + 1):
            for some in itertools.combinations(self.drawn, size):
                for items in itertools.product(*([(at, index) for index in values[at]] for at in some)):
                    yield self.combination(items)

    def _orders(self) -> Iterator[Combination]:
        kinds = [kind.__name__ for kind in self.design.operations if self.names.index(kind.__name__) in self.drawn]
        for pair in itertools.product(kinds, repeat=2):
            if (needs := self.design.order(*pair)) is not None:
                items = tuple(self.item(*one) for one in (dict.fromkeys(pair, True) | needs).items())
                if all(at in self.drawn for at, _ in items):
                    yield Combination(self._bit[pair], items, pair)

    def _place_of(self, items: tuple[Item, ...]) -> int:
        """Of the first clause that can draw these items together, or -1."""
        plain, least = [0] * len(self.names), max(self.places[at] for at, _ in items)
        if self.extend(plain, (), items, least):
            return least
        later = sorted({self.places[at] for at in self.drawn if self.places[at] > least})
        if not later or not self.extend(plain, (), items, later[-1]):
            return -1
        return next(place for place in later if self.extend(plain, (), items, place))
