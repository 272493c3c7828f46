"""Which values of a design go together, and which combinations of them each clause has to cover (are *due* in it).

A clause draws its own features and those of the clauses before it. So a combination is due in the last clause that owns
one of its features, or in a later one if the constraints need that one's feature too. A core clause never gets a strict
feature.

For speed, features and values go by their indices here, and a set of them is an integer with one bit for each.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from conformance.clauses.case import Case
from conformance.parts.catalogue import strictness

from .design import Among, Design, Row

Item = tuple[int, int]  # a feature and one of its values, by their indices
Choice = list[int]  # for each feature, the index of its value


class Combination(NamedTuple):
    """`bits` are those of `Table.bits` that a case must have. With `order`, two operations must come in that order."""

    bits: int
    items: tuple[Item, ...]
    order: tuple[str, ...] = ()


def uncovered(combinations: list[Combination], bits: int) -> list[Combination]:
    """The combinations that a case with these `Table.bits` does not have."""
    return [combination for combination in combinations if combination.bits & bits != combination.bits]


class _IndexedRule(NamedTuple):
    features: list[int]
    pick: Callable[[Choice], Any]  # gives the indices of their values in a choice
    holds: Callable[..., object]
    answers: dict[Any, bool]  # a cache of `holds`, by what `pick` gave


class Table:
    """The features of one design, by index.

    Args:
        design: The features and their constraints.
        chosen: The ids of the clauses in the run. Only their features and those of the design's base are drawn and
            covered. Any other appears only where a constraint needs it.
        strength: 2 to cover all pairs of values, and 3 for all triples.
    """

    def __init__(self, design: Design, chosen: Collection[str], strength: int) -> None:
        self.design = design
        self.strength = strength
        declared = design.declared()
        self.names = list(declared)
        self.features = list(declared.values())
        self.positions: list[int] = []  # for each feature, the position of its owner in the catalogue
        self.drawn: list[int] = []
        self.costly: set[Item] = set()
        self._members: list[list[tuple[Any, ...]]] = []  # by feature and value; only an `Among` has several
        # An item, or a pair of operations in order, gets its bit when it is first asked for.
        self._bit: dict[Any, int] = defaultdict(lambda: 1 << len(self._bit))
        # For the path of a field: each value that it may have, with that value's bit and owner.
        self._values_by_path: dict[str, list[tuple[Any, int, str]]] = defaultdict(list)

        for index, feature in enumerate(self.features):
            self.positions.append(strictness(feature.owner))
            if feature.owner in chosen or feature.owner in design.base:
                self.drawn.append(index)
            self._members.append(list(map(_members_of, feature.values)))
            for value, members in enumerate(self._members[index]):
                if value >= len(feature.values) - feature.costly:
                    self.costly.add((index, value))
                for member in members:
                    self._values_by_path[feature.path].append((member, self._bit[index, value], feature.owner))
        self.first_position = min(self.positions)

        self._rules_by_feature: dict[int, list[_IndexedRule]] = defaultdict(list)
        for rule in design.rules():
            indices = list(map(self.names.index, rule.names))
            indexed = _IndexedRule(indices, itemgetter(*indices), rule.holds, {})
            for index in indices:
                self._rules_by_feature[index].append(indexed)
        self._due: dict[int, list[Combination]] | None = None

    def due(self, clause_id: str) -> list[Combination]:
        """The combinations that this clause has to cover."""
        if self._due is None:
            self._due = defaultdict(list)
            for combination in itertools.chain(self._combinations(), self._orders()):
                self._due[self._first_position_for(combination.items)].append(combination)
        return self._due[strictness(clause_id)]

    def bits(self, case: Case, missed: Collection[str] = ()) -> int:
        """The values and the orders of operations in a finished case, without the features of the `missed` clauses."""
        found = 0
        for path, value in self.design.facts(case):
            for member, bit, owner in self._values_by_path.get(path, ()):
                if member == value and type(member) is type(value) and owner not in missed:
                    found |= bit
        kinds = [type(op).__name__ for op in getattr(case, "ops", ())]
        for pair in set(itertools.combinations(kinds, 2)):
            found |= self._bit.get(pair, 0)
        return found

    def describe(self, combination: Combination) -> str:
        if combination.order:
            return " before ".join(combination.order)
        values = []
        for feature, value in combination.items:
            values.append(f"{self.names[feature]}={self._members[feature][value][0]!r}")
        return ", ".join(values)

    def plain_choice(self) -> Choice:
        """Every feature at its first value."""
        return [0] * len(self.names)

    def row(self, choice: Choice, rng: random.Random) -> Row:
        """The values themselves, by name. For an `Among`, one member is drawn."""
        row = {}
        for feature, name in enumerate(self.names):
            row[name] = rng.choice(self._members[feature][choice[feature]])
        return row

    def combination(self, items: tuple[Item, ...]) -> Combination:
        bits = 0
        for item in items:
            bits += self._bit[item]
        return Combination(bits, items)

    def item(self, name: str, value: Any) -> Item:
        feature = self.names.index(name)
        for index, members in enumerate(self._members[feature]):
            if value in members:
                return feature, index
        raise ValueError(f"the feature {name} has no value {value!r}")

    def extend(
        self,
        choice: Choice,
        fixed: Collection[int],
        items: Collection[Item],
        position: int,
        rng: random.Random | None = None,
    ) -> Choice | None:
        """A copy of `choice` that has the `items` and meets all constraints, or None if there is none.

        To meet them it may change any feature that is not `fixed` and whose owner is at `position` or before it.
        With `rng`, it tries their values in random order.
        """
        extended = list(choice)
        keep = set(fixed)
        changed = []
        for feature, value in items:
            if choice[feature] != value:
                if feature in fixed:
                    return None
                changed.append(feature)
            extended[feature] = value
            keep.add(feature)
        if self._repair(extended, keep, changed, position, rng):
            return extended
        return None

    def _repair(
        self, choice: Choice, fixed: set[int], changed: list[int], position: int, rng: random.Random | None
    ) -> bool:
        """Backtrack in place until no rule about a `changed` feature is broken. Returns whether that worked.

        One of the features of a broken rule must change, so trying each of them misses no solution.
        """
        broken = self._first_broken_rule(choice, changed)
        if broken is None:
            return True
        fixed = set(fixed)
        for feature in broken.features:
            if feature in fixed or self.positions[feature] > position:
                continue
            fixed.add(feature)
            original = choice[feature]
            alternatives = list(range(len(self._members[feature])))
            alternatives.remove(original)
            if rng is not None:
                alternatives = rng.sample(alternatives, len(alternatives))
            for value in alternatives:
                choice[feature] = value
                if self._repair(choice, fixed, [feature, *changed], position, rng):
                    return True
            choice[feature] = original
        return False

    def _first_broken_rule(self, choice: Choice, changed: list[int]) -> _IndexedRule | None:
        for feature in changed:
            for rule in self._rules_by_feature[feature]:
                key = rule.pick(choice)
                holds = rule.answers.get(key)
                if holds is None:
                    values = [self._members[index][choice[index]][0] for index in rule.features]
                    holds = rule.answers[key] = bool(rule.holds(*values))
                if not holds:
                    return rule
        return None

    def _combinations(self) -> Iterator[Combination]:
        """Every single value, every pair, and at strength 3 every triple, whether or not it is valid."""
        items_by_feature = list(map(self._items_to_cover, self.drawn))
        for size in range(1, self.strength + 1):
            for item_lists in itertools.combinations(items_by_feature, size):
                for items in itertools.product(*item_lists):
                    yield self.combination(items)

    def _items_to_cover(self, feature: int) -> list[Item]:
        """A feature's first value mostly stands for its absence, and needs no covering: see `Feature`."""
        values = self._members[feature]
        items = [(feature, value) for value in range(len(values))]
        if values[0][0] and self.positions[feature] == self.first_position:
            return items
        return items[1:]

    def _orders(self) -> Iterator[Combination]:
        """Every two kinds of operation in both orders, and each kind twice, where the design allows it."""
        kinds = []
        for kind in self.design.operations:
            if self.names.index(kind.__name__) in self.drawn:
                kinds.append(kind.__name__)
        for pair in itertools.product(kinds, repeat=2):
            needed = self.design.order(*pair)
            if needed is None:
                continue
            row = dict.fromkeys(pair, True) | needed
            items = tuple(itertools.starmap(self.item, row.items()))
            if set(self.drawn).issuperset(features_of(items)):
                yield Combination(self._bit[pair], items, pair)

    def _first_position_for(self, items: tuple[Item, ...]) -> int:
        """The position of the first clause that can draw these items together, or -1 if none can."""
        plain = self.plain_choice()
        earliest = max(self.positions[feature] for feature, _ in items)
        if self.extend(plain, (), items, earliest):
            return earliest
        later = sorted({self.positions[feature] for feature in self.drawn if self.positions[feature] > earliest})
        # The last clause may draw everything, so most invalid combinations are rejected in one attempt.
        if later and self.extend(plain, (), items, later[-1]):
            for position in later:
                if self.extend(plain, (), items, position):
                    return position
        return -1


def features_of(items: Collection[Item]) -> set[int]:
    return {feature for feature, _ in items}


def _members_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Among):
        return value.members
    return (value,)
