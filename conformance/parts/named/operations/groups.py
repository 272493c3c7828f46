"""Groups: their options, adding one, and those that must be refused."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from conformance import causes
from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.clauses.subject import trusted
from conformance.clauses.transcript import call
from conformance.compare import expect, tally

from ..cases import Op, Program, State
from ..side import keywords

if TYPE_CHECKING:
    from ..judge import Twins


# What spoils a group, and the type of the refusal. `taken` is a parameter of another group.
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
FLAWS_OF_ADDITIONS = list(FLAWS)[:4]  # for the others no type is required
_ALL_FLAWS = FLAWS | {"option": ("group['lr'] = -1.0", ValueError)}  # only the wrapped optimizer can refuse that


@dataclass(frozen=True)
class SetOption(Op):
    """Without `options`, it sets one of those that a load must restore."""

    owner = "named.step"
    group: int = index()
    key: int = index()
    options: dict[str, Any] = field(default_factory=dict)

    def needs(self, state: State) -> set[str]:
        return {"live_groups"} if state.loaded else set()

    def run(self, twins: "Twins") -> None:
        others = ({key: value} for key, value in twins.state.wrapped.others.items())
        choices: list[dict[str, Any]] = [{"lr": 0.05}, {"lr": 0.0}, {"lr": 0.03}, *others]
        update = call("update", **keywords(self.options or choices[self.key % len(choices)]))
        at = self.group % len(twins.state.groups)
        # After a restart, `theirs` may have the group elsewhere.
        members = [sorted(names) for names, _ in twins.theirs.layout] or [sorted(twins.state.groups[0])]
        wanted, rank = sorted(twins.state.groups[at]), twins.state.groups[:at].count(twins.state.groups[at])
        with trusted():
            twins.plain.run(f"optimizer.param_groups[{at}].{update}")
        twins.theirs.run(
            f"optimizer.param_groups[{[i for i, one in enumerate(members) if one == wanted][rank]}].{update}"
        )


@dataclass(frozen=True)
class ReadGroups(Op):
    owner = "named.groups.forms"

    def needs(self, state: State) -> set[str]:
        return {"live_groups"} if state.loaded else set()

    def run(self, twins: "Twins") -> None:
        twins.compare_live("param_groups")


@dataclass(frozen=True)
class AddGroup(Op):
    """Of `size` parameters that are in no group."""

    owner = "named.groups.add"
    first: int = index()
    size: int = owned("named.groups.add", 1)
    options: dict[str, Any] = owned("named.groups.add", {})
    form: str = owned("named.groups.add", "", by_value=True)

    def ready(self, state: State) -> bool:
        # A load or a copy gives every torch.optim the default `differentiable`, which only later groups then have.
        uneven = (state.loaded or state.copied) and not state.wrapped.differentiable
        return bool(state.spare) and not state.scheduler and not uneven

    def change(self, state: State) -> None:
        state.groups.append(self._names(state))

    def run(self, twins: "Twins") -> None:
        names, theirs = self._names(twins.state), twins.theirs
        # A checkpoint has no defaults, so those of a restarted optimizer are still decoys.
        options = {**twins.plain.optimizer.defaults, **self.options} if twins.state.rebuilt else self.options
        with trusted():
            twins.plain.run(f"optimizer.add_param_group({theirs.group(names, options)})")
        theirs.run(f"optimizer.add_param_group({theirs.group(names, options, self.form)})")
        theirs.layout.append((names, self.options))

    def _names(self, state: State) -> list[str]:
        at = self.first % len(spare := state.spare)
        return [*spare[at:], *spare[:at]][: self.size]


@dataclass(frozen=True)
class AddInvalid(Op):
    """What it leaves behind is open, unless the case demands that it is nothing."""

    owner = "named.groups.add"
    flaw: str = owned("named.groups.add", "repeated", by_value=True)
    taken: int = index()
    position: int = index()

    def ready(self, state: State) -> bool:
        return bool(state.grouped) and (self.flaw != "option" or state.wrapped.checks_groups)

    def needs(self, state: State) -> set[str]:
        return set() if self.flaw in FLAWS_OF_ADDITIONS else {"atomic_adds"}

    def change(self, state: State) -> None:
        state.used.add("atomic_adds")
        state.over = not state.case.atomic_adds

    def phase(self, case: Program) -> int:
        return int(not case.atomic_adds)

    def run(self, twins: "Twins") -> None:
        state, what = twins.state, f"adding an invalid group ({self.flaw})"
        named = _spoil(
            twins, self.flaw, state.spare, {"lr": 0.3}, state.grouped[self.taken % len(state.grouped)], self.position
        )

        def add() -> None:
            twins.theirs.run("optimizer.add_param_group(group)", "must be refused")

        if not twins.case.atomic_adds:
            return expect.refusal(what, add, named)
        if not twins.raises_and_changes_nothing("a refused add_param_group", add):
            expect.that(
                self.flaw not in FLAWS_OF_ADDITIONS,
                f"{what} was accepted, and must be refused",
                causes.ACCEPTED_ARGUMENT,
            )
            twins.stopped = True
            tally.missed("named.groups.add-atomic")
        elif not state.loaded or twins.case.live_groups:
            twins.compare_live("param_groups")


@dataclass(frozen=True)
class BuildInvalid(Op):
    """A second optimizer for the same parameters, with one of the groups spoilt."""

    owner = "named.groups.invalid"
    flaw: str = owned("named.groups.invalid", "foreign", by_value=True)
    group: int = index()
    position: int = index()

    def ready(self, state: State) -> bool:
        return self.flaw != "repeated" or sum(map(bool, state.groups)) > 1

    def run(self, twins: "Twins") -> None:
        groups, theirs = twins.state.groups, twins.theirs
        at = self.group % len(groups)
        elsewhere = [name for index, names in enumerate(groups) if index != at for name in names]
        named = _spoil(twins, self.flaw, groups[at], {}, (elsewhere or list(theirs.params))[-1], self.position)
        sources = ("group" if index == at else theirs.group(names, {}) for index, names in enumerate(groups))
        build = theirs.construction(f"[{', '.join(sources)}]", twins.options)
        expect.refusal(
            f"an invalid group ({self.flaw}) at index {at}", lambda: theirs.run(build, "must be refused"), named
        )


def _spoil(
    twins: "Twins", flaw: str, names: list[str], options: dict[str, Any], taken: str, position: int
) -> type[Exception]:
    edit, named = _ALL_FLAWS[flaw]
    twins.theirs.run(f"group = {twins.theirs.group(names, options)}")
    twins.theirs.run(edit.format(at=position % (len(names) + 1), taken=f"params[{taken!r}]"))
    return named
