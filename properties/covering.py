"""Builds cases until every combination that is due in a clause occurs in one of them: a greedy covering array.

Coverage is read from the finished case, and not from the row that it was built from. So a value that got lost in
building is chosen again.

Every draw from `Cover.rng` decides the cases that follow. Adding, dropping or moving one changes the clause's digest.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from conformance.clauses.case import Case, Operation, possible
from conformance.clauses.ownership import owners
from conformance.parts.catalogue import strictness

from .design import Row
from .table import Choice, Combination, Item, Table, features_of, uncovered

T = TypeVar("T")

_TRIES = 60  # for a combination that its cases keep losing. Then it is given up, and shows as missing
_FULL_TRIES = 3  # after these, few other features are added, since they may be what is in its way
# How many of the uncovered combinations are considered for one case, and how many are added to it.
_MOST_CONSIDERED = 300
_MOST_ADDED = 14


class Cover:
    """Generates the cases of one clause from one table. `density` is the chance that a free feature is switched on."""

    def __init__(self, table: Table, clause_id: str, seed: int) -> None:
        self.table = table
        self.clause_id = clause_id
        self.position = strictness(clause_id)
        self.rng = random.Random(f"{seed} {clause_id} {table.names}")
        self.due = table.due(clause_id)
        # Of the last case that `case_with` returned.
        self.last_choice: Choice = []
        self._last_bits = 0

    def cases(self) -> Iterator[Case]:
        """A case for each of the clause's own values alone, and then mixed cases until all is covered."""
        pending = self._shuffled(self.due)
        for combination in self.due:
            if len(combination.items) != 1 or combination.order:
                continue
            case = self.case_with(combination, density=0)
            if case is not None:
                pending = uncovered(pending, self._last_bits)
                yield case
        yield from self._cover(pending)

    def again_with(self, anchor: Row) -> Iterator[Case]:
        """Beyond what is due: cover the pairs of the base's features once more, each with the values of `anchor`."""
        table = self.table
        anchor_items = tuple(itertools.starmap(table.item, anchor.items()))
        pending = []
        for base_id in table.design.base:
            for pair in table.due(base_id):
                if len(pair.items) != 2 or pair.order:
                    continue
                anchored = table.combination(pair.items + anchor_items)
                if table.extend(table.plain_choice(), (), anchored.items, self.position):
                    pending.append(anchored)
        return self._cover(self._shuffled(pending), tries=4)

    def at_random(self, density: float) -> Case | None:
        """A case around a random combination that has no costly value."""
        for combination in self.rng.choices(self.due, k=9):
            if self.table.costly.isdisjoint(combination.items):
                return self.case_with(combination, density)
        return self.case_with(self.due[0], density)

    def case_with(
        self, wanted: Combination, density: float, pending: Sequence[Combination] = (), tries: int = _TRIES
    ) -> Case | None:
        """A case of this clause that has `wanted`, and as many of `pending` as fit. None if no try gives one."""
        for attempt in range(tries):
            if attempt < _FULL_TRIES:
                choice = self._choose(wanted, pending, density)
            else:
                choice = self._choose(wanted, (), min(density, 0.05))
            case = self._build(self.table.row(choice, self.rng), wanted.order)
            bits = self.table.bits(case)
            if bits & wanted.bits == wanted.bits and self.is_own(case):
                self.last_choice = choice
                self._last_bits = bits
                return case
        return None

    def is_own(self, case: Case) -> bool:
        """Whether this clause is the case's strictest owner. A case with no feature is the design's first clause's."""
        return max([self.table.first_position, *map(strictness, owners(case))]) == self.position

    def _cover(self, pending: list[Combination], tries: int = _TRIES) -> Iterator[Case]:
        # Features with many values come first, since each of their values needs a case of its own.
        pending.sort(key=self._number_of_values, reverse=True)
        while pending:
            case = self.case_with(pending[0], self.table.design.density, pending, tries)
            if case is None:
                pending = pending[1:]
            else:
                pending = uncovered(pending, self._last_bits)
                yield case

    def _number_of_values(self, combination: Combination) -> int:
        return sum(len(self.table.features[feature].values) for feature, _ in combination.items)

    def _shuffled(self, items: list[T]) -> list[T]:
        return self.rng.sample(items, len(items))

    def _choose(self, wanted: Combination, pending: Sequence[Combination], density: float) -> Choice:
        """Choose a value for every feature: those of `wanted`, then of other pending combinations, then at random."""
        table = self.table
        choice = table.extend(table.plain_choice(), (), wanted.items, self.position, self.rng)
        assert choice is not None
        fixed = features_of(wanted.items)
        costly = table.costly.intersection(wanted.items)

        considered = 0
        added = 0
        for combination in pending:
            if _contradicts(combination.items, choice, fixed) or table.costly.intersection(combination.items) != costly:
                continue
            considered += 1
            is_new = not fixed.issuperset(features_of(combination.items))
            if is_new and self._try_to_add(combination.items, choice, fixed):
                added += 1
            if considered == _MOST_CONSIDERED or added == _MOST_ADDED:
                break

        for feature in self._shuffled(table.drawn):
            position = table.positions[feature]
            cheap_values = len(table.features[feature].values) - table.features[feature].costly
            if feature in fixed or position > self.position or cheap_values <= 1:
                continue
            chance = density
            if position in (self.position, table.first_position):
                chance *= 2
            if costly:
                chance /= 3
            if self.rng.random() < chance:
                self._try_to_add([(feature, self.rng.randrange(1, cheap_values))], choice, fixed)
        return choice

    def _try_to_add(self, items: Sequence[Item], choice: Choice, fixed: set[int]) -> bool:
        """If the constraints allow the items, put them into `choice` and their features into `fixed`."""
        extended = self.table.extend(choice, fixed, items, self.position, self.rng)
        if extended is None:
            return False
        choice[:] = extended
        fixed.update(features_of(items))
        return True

    def _build(self, row: Row, order: tuple[str, ...]) -> Case:
        """The case for a row. `order` names two kinds of operation that must come in that order, or is empty."""
        design = self.table.design
        case: Any = design.build(row, self.rng)
        if not design.operations:
            return case.effective()

        kinds = [kind for kind in design.operations if row[kind.__name__]]
        for kind in list(kinds):
            if order == (kind.__name__, kind.__name__):
                kinds.append(kind)
        ops = [design.operation(kind, row, self.rng) for kind in self._shuffled(kinds)]
        ops = self._sequence(case, ops, order)
        if len(ops) < 9 and self.rng.random() < 0.3:
            ops = ops + ops  # so that each operation also comes between two of another
        return dataclasses.replace(case, ops=ops).effective()

    def _sequence(self, case: Case, ops: list[Operation], order: tuple[str, ...]) -> list[Operation]:
        """Put the operations in an order in which they can run. One that never becomes possible is dropped.

        The design's filler, such as a training step, goes before an operation that is not possible yet, at random
        between others, and at the end.
        """
        ops.sort(key=lambda op: op.phase(case))
        if len(set(order)) == 2:
            names = [type(op).__name__ for op in ops]
            first, second = map(names.index, order)
            if first > second:
                ops.insert(second, ops.pop(first))

        filler = self.table.design.filler
        state = case.start()
        sequence: list[Operation] = []
        while ops:
            if filler and (not ops[0].possible(state) or self._draws_a_filler(ops, case)):
                sequence += possible([filler()], state)
            sequence += possible([ops.pop(_index_of_next(ops, case, state))], state)
        if filler:
            sequence += possible([filler()], state)
        return sequence

    def _draws_a_filler(self, ops: list[Operation], case: Case) -> bool:
        """Never while an operation that must come early is still waiting."""
        return all(op.phase(case) >= 0 for op in ops) and self.rng.random() < 0.3


def _contradicts(items: Sequence[Item], choice: Choice, fixed: set[int]) -> bool:
    return any(feature in fixed and choice[feature] != value for feature, value in items)


def _index_of_next(ops: list[Operation], case: Case, state: Any) -> int:
    """The first operation that is possible now, or 0 if none is. One that ends a case does not jump the queue."""
    last_phase = max(0, ops[0].phase(case))
    for index, op in enumerate(ops):
        if op.possible(state) and op.phase(case) <= last_phase:
            return index
    return 0
