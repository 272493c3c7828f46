"""Beyond the cover: Hypothesis makes a case longer, with operations that the state which it has reached allows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from conformance.clauses.case import Case, Operation, possible

from .covering import Cover
from .table import Item

_GENERATE_ONLY = settings(
    database=None,
    derandomize=False,
    deadline=None,
    phases=[Phase.generate],
    stateful_step_count=10,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


def explored(cover: Cover, count: int) -> Iterator[Case]:
    """Hypothesis only draws. The cases run afterwards, in supervised workers like any other."""
    found: list[Case] = []
    if count and cover.table.design.operations:
        salt = cover.details.getrandbits(32)
        machine: Any = seed(salt)(lambda: _Program(cover, salt, found))
        run_state_machine_as_test(machine, settings=settings(_GENERATE_ONLY, max_examples=count))
    return iter(found)


class _Program(RuleBasedStateMachine):
    """Its draws are all small. Hypothesis mixes constants of the loaded modules into larger ones."""

    def __init__(self, cover: Cover, salt: int, found: list[Case]) -> None:
        super().__init__()
        self.cover, self.table, self.salt, self.found = cover, cover.table, salt, found
        self.case: Any = None

    @initialize(digits=st.tuples(st.integers(0, 99), st.integers(0, 99)))
    def begin(self, digits: tuple[int, int]) -> None:
        self.cover = cover = Cover(self.table, self.cover.clause_id, hash((self.salt, *digits)))
        while self.case is None:
            self.case = cover.at_random(self.table.design.density)
        self.state = self.case.start()
        self.ops: list[Operation] = possible(self.case.ops, self.state)
        design, self.start = self.table.design, cover.last_choice
        in_ops = {name for kind in design.operations for name in (kind.__name__, *design.fields_of(kind))}
        self.setup = {at for at, name in enumerate(self.table.names) if name not in in_ops}
        self.drawn = [at for at in self.table.drawn if self.table.places[at] <= cover.place]
        self.kinds = [kind for kind in design.operations if self.table.names.index(kind.__name__) in self.drawn]
        self.earlier = [self._items(kind, self.start) for kind in design.operations]

    @rule(data=st.data())
    def operate(self, data: st.DataObject) -> None:
        table, design = self.table, self.table.design
        if not (kinds := [kind for kind in self.kinds if kind().possible(self.state)]):
            return
        kind, choice = data.draw(st.sampled_from(kinds)), [0] * len(table.names)
        choice[table.names.index(kind.__name__)] = 1
        for at in (at for at in map(table.names.index, design.fields_of(kind)) if at in self.drawn):
            if data.draw(st.integers(0, 2)) == 2:
                choice[at] = data.draw(st.integers(1, len(table.features[at].values) - 1))
        items = self._items(kind, choice)
        op = design.operation(kind, table.row(choice, self.cover.details), self.cover.details)
        if op.possible(self.state) and all(self._meets(items, earlier) for earlier in self.earlier):
            op.advance(self.state)
            self.ops.append(op)
            self.earlier.append(items)

    @precondition(lambda self: self.table.design.filler)
    @rule()
    def go_on(self) -> None:
        self.ops += possible([self.table.design.filler()], self.state)  # type: ignore[misc]

    def teardown(self) -> None:
        if self.case is None:
            return
        if self.table.design.filler:
            self.go_on()
        if self.cover.is_own(case := dataclasses.replace(self.case, ops=self.ops).effective()):
            self.found.append(case)

    def _items(self, kind: type, choice: list[int]) -> dict[int, int]:
        names = (kind.__name__, *self.table.design.fields_of(kind))
        return (
            {at: choice[at] for at in map(self.table.names.index, names)}
            if choice[self.table.names.index(names[0])]
            else {}
        )

    def _meets(self, items: dict[int, int], earlier: dict[int, int]) -> bool:
        """Whether the constraints allow an operation beside the set-up and an earlier one."""
        together: list[Item] = list((earlier | items).items())
        return bool(self.table.extend(self.start, self.setup, together, self.cover.place))
