"""Longer cases than coverage needs: a Hypothesis state machine appends operations that the case's state allows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from conformance.clauses.case import Case, Operation, possible

from .covering import Cover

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
        salt = cover.rng.getrandbits(32)
        machine: Any = seed(salt)(lambda: _CaseExtender(cover, salt, found))
        run_state_machine_as_test(machine, settings=settings(_GENERATE_ONLY, max_examples=count))
    return iter(found)


class _CaseExtender(RuleBasedStateMachine):
    """Each run takes a random case, appends operations to it, and adds the result to `found`.

    It draws only small integers. Into larger ranges Hypothesis mixes constants from the loaded modules, so the cases
    would change with the source. It also orders rules by name, so renaming one changes them too.
    """

    def __init__(self, cover: Cover, salt: int, found: list[Case]) -> None:
        super().__init__()
        self.cover = cover
        self.table = cover.table
        self.salt = salt
        self.found = found
        self.case: Any = None

    @initialize(digits=st.tuples(st.integers(0, 99), st.integers(0, 99)))
    def begin(self, digits: tuple[int, int]) -> None:
        table = self.table
        self.cover = Cover(table, self.cover.clause_id, hash((self.salt, *digits)))
        while self.case is None:
            self.case = self.cover.at_random(table.design.density)
        self.state = self.case.start()
        self.ops: list[Operation] = possible(self.case.ops, self.state)
        self.first_choice = self.cover.last_choice
        self.drawn = [feature for feature in table.drawn if table.positions[feature] <= self.cover.position]

        self.setup_features = set(range(len(table.names)))  # those that belong to no operation, and so stay fixed
        self.kinds = []  # of the operations that may be appended
        self.earlier_ops = []  # the values of each operation so far, by feature
        for kind in table.design.operations:
            features = self._features_of(kind)
            self.setup_features.difference_update(features)
            if features[0] in self.drawn:
                self.kinds.append(kind)
            self.earlier_ops.append(self._values_of(kind, self.first_choice))

    @rule(data=st.data())
    def operate(self, data: st.DataObject) -> None:
        table = self.table
        kinds = [kind for kind in self.kinds if kind().possible(self.state)]
        if not kinds:
            return
        kind = data.draw(st.sampled_from(kinds))
        presence, *fields = self._features_of(kind)
        choice = table.plain_choice()
        choice[presence] = 1
        for feature in fields:
            if feature in self.drawn and data.draw(st.integers(0, 2)) == 2:
                choice[feature] = data.draw(st.integers(1, len(table.features[feature].values) - 1))
        values = self._values_of(kind, choice)
        op = table.design.operation(kind, table.row(choice, self.cover.rng), self.cover.rng)
        if op.possible(self.state) and self._constraints_allow(values):
            op.advance(self.state)
            self.ops.append(op)
            self.earlier_ops.append(values)

    @precondition(lambda self: self.table.design.filler)
    @rule()
    def go_on(self) -> None:
        self.ops += possible([self.table.design.filler()], self.state)  # type: ignore[misc]

    def teardown(self) -> None:
        if self.case is None:
            return
        if self.table.design.filler:
            self.go_on()
        case = dataclasses.replace(self.case, ops=self.ops).effective()
        if self.cover.is_own(case):
            self.found.append(case)

    def _features_of(self, kind: type) -> list[int]:
        """The feature that says whether an operation of this kind is present, and then those of its fields."""
        names = [kind.__name__, *self.table.design.fields_of(kind)]
        return list(map(self.table.names.index, names))

    def _values_of(self, kind: type, choice: list[int]) -> dict[int, int]:
        """Empty if the choice has no operation of this kind."""
        features = self._features_of(kind)
        if not choice[features[0]]:
            return {}
        return {feature: choice[feature] for feature in features}

    def _constraints_allow(self, values: dict[int, int]) -> bool:
        """Whether an operation with these values goes with the set-up and with each earlier operation."""
        for earlier in self.earlier_ops:
            items = list((earlier | values).items())
            if self.table.extend(self.first_choice, self.setup_features, items, self.cover.position) is None:
                return False
        return True
