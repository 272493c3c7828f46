"""Parameter groups: changing their options, adding one, and invalid ones that must be refused."""

from dataclasses import dataclass, field
from typing import Any

from conformance import causes
from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.clauses.subject import trusted
from conformance.clauses.transcript import call
from conformance.compare import expect, tally

from ..cases import Op, Program, ProgramState
from ..comparisons import compare_live_groups
from ..pair import OptimizerPair
from ..side import GroupSpec
from ..source import group_source, options_source
from .training import UsesParamGroups

# The line that makes a group invalid, and the error that must refuse it. `taken` is a parameter of another group.
FLAWS: dict[str, tuple[str, type[Exception]]] = {
    "no-dict": ("group = group['params']", AssertionError),
    "foreign": ("group['params'].insert({at}, nn.Parameter(randn((5,), '')))", ValueError),
    "copy": ("group['params'].insert({at}, nn.Parameter({taken}.detach()))", ValueError),
    "repeated": ("group['params'].insert({at}, {taken})", ValueError),
    "tensor-for-dict": ("group = {taken}", AssertionError),
    "no-params": ("del group['params']", AssertionError),
    "non-tensor": ("group['params'].insert({at}, 1.5)", TypeError),
    "name": ("group['params'].insert({at}, 'w')", TypeError),
}
FLAWS_REFUSED_BY_ADD = ("no-dict", "foreign", "copy", "repeated")  # `add_param_group` need not refuse the others
_ALL_FLAWS = FLAWS | {"option": ("group['lr'] = -1.0", ValueError)}  # only the wrapped optimizer can refuse that


@dataclass(frozen=True)
class SetOption(UsesParamGroups):
    """Write `options` into a group. Without them, `key` picks one of the options that a load must restore."""

    owner = "named.step"
    group: int = index()
    key: int = index()
    options: dict[str, Any] = field(default_factory=dict)

    def run(self, pair: OptimizerPair) -> None:
        choices: list[dict[str, Any]] = [{"lr": 0.05}, {"lr": 0.0}, {"lr": 0.03}]
        for key, value in pair.state.wrapped.nondefault_options.items():
            choices.append({key: value})
        update = call("update", **options_source(self.options or choices[self.key % len(choices)]))
        at = self.group % len(pair.state.groups)
        with trusted():
            pair.plain.run(f"optimizer.param_groups[{at}].{update}")
        pair.tested.run(f"optimizer.param_groups[{_index_in_tested(pair, at)}].{update}")


def _index_in_tested(pair: OptimizerPair, plain_index: int) -> int:
    """A restart may have reordered the implementation's groups. Empty ones keep their order among themselves."""
    if not pair.tested.group_specs:
        return 0
    names = pair.state.groups[plain_index]
    matches = []
    for at, group in enumerate(pair.tested.group_specs):
        if sorted(group.names) == sorted(names):
            matches.append(at)
    equal_groups_before = pair.state.groups[:plain_index].count(names)
    return matches[equal_groups_before]


@dataclass(frozen=True)
class ReadGroups(UsesParamGroups):
    """Compare the members and options of `optimizer.param_groups`."""

    owner = "named.groups.forms"

    def run(self, pair: OptimizerPair) -> None:
        compare_live_groups(pair)


@dataclass(frozen=True)
class AddGroup(Op):
    """Call `add_param_group` with `size` parameters that are in no group yet."""

    owner = "named.groups.add"
    first: int = index()
    size: int = owned("named.groups.add", 1)
    options: dict[str, Any] = owned("named.groups.add", {})
    form: str = owned("named.groups.add", "", by_value=True)

    def ready(self, state: ProgramState) -> bool:
        # A load or a copy adds the default `differentiable` to any optimizer, and only later groups would get it.
        if (state.loaded or state.copied) and not state.wrapped.has_differentiable_option:
            return False
        return bool(state.ungrouped) and not state.scheduler

    def update_state(self, state: ProgramState) -> None:
        state.groups.append(self._names(state))

    def run(self, pair: OptimizerPair) -> None:
        names = self._names(pair.state)
        options = self.options
        if pair.state.rebuilt:  # a checkpoint holds no defaults, so the restarted optimizer's are still wrong
            options = {**pair.plain.optimizer.defaults, **self.options}
        with trusted():
            pair.plain.run(f"optimizer.add_param_group({group_source(names, options)})")
        pair.tested.run(f"optimizer.add_param_group({group_source(names, options, self.form)})")
        pair.tested.group_specs.append(GroupSpec(names, self.options))

    def _names(self, state: ProgramState) -> list[str]:
        ungrouped = state.ungrouped
        at = self.first % len(ungrouped)
        rotated = ungrouped[at:] + ungrouped[:at]
        return rotated[: self.size]


@dataclass(frozen=True)
class AddInvalid(Op):
    """`add_param_group` must refuse an invalid group.

    With `atomic_adds` the refusal must change nothing. Without, the optimizer may be left broken, so the case ends.
    """

    owner = "named.groups.add"
    flaw: str = owned("named.groups.add", "repeated", by_value=True)
    taken: int = index()
    position: int = index()

    def ready(self, state: ProgramState) -> bool:
        return bool(state.grouped) and (self.flaw != "option" or state.wrapped.validates_groups)

    def required_flags(self, state: ProgramState) -> set[str]:
        if self.flaw in FLAWS_REFUSED_BY_ADD:
            return set()
        return {"atomic_adds"}

    def update_state(self, state: ProgramState) -> None:
        state.used_flags.add("atomic_adds")
        state.finished = not state.case.atomic_adds

    def phase(self, case: Program) -> int:
        return 0 if case.atomic_adds else 1

    def run(self, pair: OptimizerPair) -> None:
        state = pair.state
        what = f"adding an invalid group ({self.flaw})"
        taken = state.grouped[self.taken % len(state.grouped)]
        error = _make_invalid_group(pair, self.flaw, GroupSpec(state.ungrouped, {"lr": 0.3}), taken, self.position)

        def add() -> None:
            pair.tested.run("optimizer.add_param_group(group)", "must be refused")

        if not pair.case.atomic_adds:
            expect.refusal(what, add, error)
        elif not pair.raises_and_changes_nothing("a refused add_param_group", add):
            may_accept = self.flaw not in FLAWS_REFUSED_BY_ADD
            expect.that(may_accept, f"{what} was accepted, and must be refused", causes.ACCEPTED_ARGUMENT)
            pair.stopped = True
            tally.missed("named.groups.add-atomic")
        elif not state.loaded or pair.case.live_groups:
            compare_live_groups(pair)


@dataclass(frozen=True)
class BuildInvalid(Op):
    """The constructor must refuse the case's groups once one of them is made invalid."""

    owner = "named.groups.invalid"
    flaw: str = owned("named.groups.invalid", "foreign", by_value=True)
    group: int = index()
    position: int = index()

    def ready(self, state: ProgramState) -> bool:
        nonempty_groups = len(state.groups) - state.groups.count([])
        return self.flaw != "repeated" or nonempty_groups > 1

    def run(self, pair: OptimizerPair) -> None:
        groups = pair.state.groups
        invalid_at = self.group % len(groups)
        sources = []
        taken = list(pair.tested.params)[-1]  # if no other group has a parameter
        for at, names in enumerate(groups):
            if at == invalid_at:
                sources.append("group")
                continue
            sources.append(group_source(names, {}))
            if names:
                taken = names[-1]
        error = _make_invalid_group(pair, self.flaw, GroupSpec(groups[invalid_at], {}), taken, self.position)
        constructor = pair.tested.constructor_source(f"[{', '.join(sources)}]", pair.options)
        what = f"an invalid group ({self.flaw}) at index {invalid_at}"
        expect.refusal(what, lambda: pair.tested.run(constructor, "must be refused"), error)


def _make_invalid_group(pair: OptimizerPair, flaw: str, valid: GroupSpec, taken: str, position: int) -> type[Exception]:
    """Sets the variable `group`. Returns the error that must refuse it."""
    edit, error = _ALL_FLAWS[flaw]
    pair.tested.run(f"group = {group_source(valid.names, valid.options)}")
    pair.tested.run(edit.format(at=position % (len(valid.names) + 1), taken=f"params[{taken!r}]"))
    return error
