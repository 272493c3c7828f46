"""Chooses cases until every combination that is due in a clause stands in one of them.

What counts is the finished case, and not the row that it was built from. So a feature that got lost is chosen again.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence

from conformance.clauses.case import Case, Operation
from conformance.clauses.ownership import owners
from conformance.parts.catalogue import strictness

from .design import Row
from .table import Choice, Combination, Table

_TRIES = 60  # for a combination that its cases keep losing. Then it is given up, and shows as missing
_MOST_TRIED, _MOST_TAKEN = 300, 14  # of the open combinations, for one case


class Cover:
    def __init__(self, table: Table, clause_id: str, seed: int) -> None:
        self.table, self.clause_id, self.place = table, clause_id, strictness(clause_id)
        self.details = random.Random(f"{seed} {clause_id} {table.names}")
        self.due = table.due(clause_id)
        self.last_choice: Choice = []
        self._last_bits = 0

    def cases(self) -> Iterator[Case]:
        """Each value of the clause's own alone, and then in company."""
        pending = self.details.sample(self.due, len(self.due))
        for combination in [one for one in self.due if len(one.items) == 1 and not one.order]:
            if case := self.case_with(combination, density=0):
                pending = self._left(pending)
                yield case
        yield from self._covering(pending)

    def again_with(self, anchor: Row) -> Iterator[Case]:
        """Beyond what is due: the pairs of the base's features once more, each beside the `anchor`."""
        table, plain = self.table, [0] * len(self.table.names)
        items = tuple(table.item(*pair) for pair in anchor.items())
        pairs = (one for id in table.design.base for one in table.due(id) if len(one.items) == 2 and not one.order)
        anchored = (table.combination(one.items + items) for one in pairs)
        pending = [one for one in anchored if table.extend(plain, (), one.items, self.place)]
        return self._covering(self.details.sample(pending, len(pending)), tries=4)

    def _covering(self, pending: list[Combination], tries: int = _TRIES) -> Iterator[Case]:
        # Those with the most values first, since each of these needs a case of its own.
        pending.sort(key=lambda one: -sum(len(self.table.features[at].values) for at, _ in one.items))
        while pending:
            case = self.case_with(pending[0], self.table.design.density, pending, tries)
            pending = self._left(pending) if case else pending[1:]
            if case:
                yield case

    def at_random(self, density: float) -> Case | None:
        cheap = (one for one in self.details.choices(self.due, k=9) if self.table.costly.isdisjoint(one.items))
        return self.case_with(next(cheap, self.due[0]), density)

    def case_with(
        self, first: Combination, density: float, pending: Sequence[Combination] = (), tries: int = _TRIES
    ) -> Case | None:
        for attempt in range(tries):
            crowded = attempt < 3  # the company may be what is in its way
            choice = self._choose(first, pending if crowded else (), density if crowded else min(density, 0.05))
            case = self._build(self.table.row(choice, self.details), first.order)
            if (bits := self.table.bits(case)) & first.bits == first.bits and self.is_own(case):
                self.last_choice, self._last_bits = choice, bits
                return case
        return None

    def is_own(self, case: Case) -> bool:
        """Whether the clause is the strictest owner in the case. The first of a design needs no feature."""
        return max([self.table.first_place, *map(strictness, owners(case))]) == self.place

    def _left(self, pending: list[Combination]) -> list[Combination]:
        """Those that the last case lacks."""
        found = self._last_bits
        return [one for one in pending if one.bits & found != one.bits]

    def _choose(self, first: Combination, pending: Sequence[Combination], density: float) -> Choice:
        table, details = self.table, self.details
        choice = table.extend([0] * len(table.names), (), first.items, self.place, details)
        assert choice is not None
        fixed, taken = {at for at, _ in first.items}, 0

        def take(items: Sequence[tuple[int, int]]) -> bool:
            if found := table.extend(choice, fixed, items, self.place, details):
                choice[:] = found
                fixed.update(at for at, _ in items)
            return bool(found)

        fitting = (one for one in pending if all(at not in fixed or choice[at] == index for at, index in one.items))
        costly = table.costly.intersection(first.items)
        fitting = (one for one in fitting if table.costly.intersection(one.items) == costly)
        for combination in itertools.islice(fitting, _MOST_TRIED):
            taken += any(at not in fixed for at, _ in combination.items) and take(combination.items)
            if taken == _MOST_TAKEN:
                break
        for at in details.sample(table.drawn, len(table.drawn)):
            chance = density * (2 if table.places[at] in (self.place, table.first_place) else 1) / (3 if costly else 1)
            cheap = len(table.features[at].values) - table.features[at].costly
            if at not in fixed and table.places[at] <= self.place and cheap > 1 and details.random() < chance:
                take([(at, details.randrange(1, cheap))])
        return choice

    def _build(self, row: Row, order: tuple[str, ...]) -> Case:
        design = self.table.design
        case = design.build(row, self.details)
        if design.operations:
            kinds = [kind for kind in design.operations if row[kind.__name__]]
            kinds += [kind for kind in kinds if order == (kind.__name__,) * 2]
            ops = [design.operation(kind, row, self.details) for kind in self.details.sample(kinds, len(kinds))]
            ops = self._sequence(case, ops, order)
            # All of it once more, so that each operation also comes between two of another.
            case = dataclasses.replace(case, ops=ops * (1 + (len(ops) < 9 and self.details.random() < 0.3)))  # type: ignore[call-arg]
        return case.effective()

    def _sequence(self, case: Case, ops: list[Operation], order: tuple[str, ...]) -> list[Operation]:
        """Next comes the first operation that the state allows. If there is none, the filler may bring one about."""
        filler, state, found = self.table.design.filler, case.start(), []
        ops.sort(key=lambda op: op.phase(case))
        if len(set(order)) == 2:
            first, second = ([type(op).__name__ for op in ops].index(name) for name in order)
            ops.insert(min(first, second), ops.pop(first))

        def append(op: Operation) -> None:
            if op.possible(state):
                op.advance(state)
                found.append(op)

        while ops:
            if filler and (not ops[0].possible(state) or (ops[0].phase(case) >= 0 and self._rests(ops, case))):
                append(filler())
            ready = next(
                (op for op in ops if op.possible(state) and op.phase(case) <= max(0, ops[0].phase(case))), None
            )
            append(ops.pop(ops.index(ready) if ready else 0))
        if filler:
            append(filler())
        return found

    def _rests(self, ops: list[Operation], case: Case) -> bool:
        return all(op.phase(case) >= 0 for op in ops) and self.details.random() < 0.3
