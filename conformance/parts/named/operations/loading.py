"""Saving a checkpoint, and loading a sound one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.clauses.subject import trusted
from conformance.clauses.transcript import call, within
from conformance.compare import expect
from conformance.errors import about_saved_state

from ..cases import Op, State
from ..layout import goes_unread, require_usual
from ..side import SCHEDULERS, keywords
from .training import Look

if TYPE_CHECKING:
    from ..judge import Twins


PRIMINGS = (
    "plainly",
    "twice",
    "after-a-look",
    "beside-some-state",
    "after-thawing",
    "without-grad",
    "at-a-rate-of-zero",
)
OMISSIONS = ("one-state", "all-state", "one-group", "group-and-state", "all-groups")
_RESUME = "named.load.resume"


@dataclass(frozen=True)
class Save(Op):
    owner = "named.save.format"

    def ready(self, state: State) -> bool:
        return bool(state.with_state) or not state.wrapped.stateful

    def run(self, twins: "Twins") -> None:
        twins.save()
        require_usual(twins.subject, checkpoint := twins.theirs["checkpoint"])
        twins.compare_checkpoint(checkpoint)
        for group in checkpoint["param_groups"]:
            with about_saved_state():
                expect.same("a saved group's names", group["params"], sorted(set(group["params"])))


class Load(Op):
    """What all operations share that load a checkpoint."""

    restarts = False
    looked_at = False  # the new optimizer's state, before the load

    def ready(self, state: State) -> bool:
        # A new eager optimizer would have state for more parameters than the checkpoint.
        return bool(state.with_state) and not (state.wrapped.eager and set(state.grouped) - state.with_state)

    def needs(self, state: State) -> set[str]:
        needed: dict[str, object] = {
            "stateless": not state.with_state or state.looked_at - state.with_state,
            "live_groups": state.scheduler,
        }
        needed |= {"precision": state.with_state and state.has_other_dtypes, "identity": state.is_confusable}
        return {name for name, holds in needed.items() if holds}

    def change(self, state: State) -> None:
        state.used.add("live_groups")
        state.loaded = True
        state.rebuilt |= self.restarts
        state.hooked &= not self.restarts
        if self.restarts:
            state.looked_at = set(state.grouped if self.looked_at else ())


@dataclass(frozen=True)
class Resume(Load):
    """Save, and load into an optimizer with other options and other state."""

    owner = _RESUME
    rewind: bool = owned(_RESUME, False)  # into the same optimizer
    reorder: bool = owned(_RESUME, False)  # the new one gets parameters and groups in another order
    defaults: bool = owned(_RESUME, False)  # it keeps its default options, some of which are integers
    alike: bool = owned(_RESUME, False)  # it is built as the first one was
    shuffle: bool = owned(_RESUME, False)  # the checkpoint is in another order
    freeze: bool = owned(_RESUME, False)  # the parameters are frozen during the load
    clear: bool = owned(_RESUME, False)  # they have no gradients then
    again: bool = owned(_RESUME, False)  # this very dict has been loaded before
    direct: bool = owned(_RESUME, False)  # it has not been through a file
    cpu: bool = owned(_RESUME, False)  # it comes back on the CPU
    no_grad: bool = owned(_RESUME, False)
    regrown: bool = owned("named.groups.add", False)  # the new optimizer gets its last group by add_param_group
    in_place: bool = owned("named.load.in-place", False)
    primed: str = owned("named.init-state", "", by_value=True)  # the new one gets its state from init_state
    before_scheduler: bool = owned("named.load.scheduler-order", False)
    after_warm_up: bool = owned("named.load.scheduler-order", False)  # another scheduler has been built by then
    unsorted: bool = owned("named.load.group-identity", False)  # the names in the saved groups
    by_alias: bool = owned("named.tied", False)  # state is under the other name

    @property
    def restarts(self) -> bool:  # type: ignore[override]
        return not self.rewind

    def ready(self, state: State) -> bool:
        wanting_a_new_one = self.reorder or self.defaults or self.regrown or self.primed or self.before_scheduler
        filled = [bool(names) for names in state.groups]
        return not (
            (self.rewind and (wanting_a_new_one or self.alike))
            or (self.alike and self.defaults)
            or (self.rewind and self.again and not self.in_place)  # training would change a checkpoint that it shares
            or (self.direct and (self.cpu or (self.rewind and (self.in_place or self.again))))
            or (self.reorder and state.scheduler)  # a scheduler knows the groups by position
            or (self.before_scheduler and not state.scheduler)
            or (self.after_warm_up and not self.before_scheduler)
            or (self.regrown and (len(filled) < 2 or not all(filled) or state.wrapped.eager))
            or (self.primed and (state.wrapped.sparse or not state.with_state))
            or (
                self.by_alias and not any(p.alias is not None and p.name in state.with_state for p in state.case.params)
            )
        ) and (not state.with_state or super().ready(state))

    def needs(self, state: State) -> set[str]:
        """A load before the scheduler is checked even where `param_groups` is dead after one."""
        return super().needs(state) - ({"live_groups"} if self.before_scheduler else set())

    def change(self, state: State) -> None:
        super().change(state)
        state.rebuilt &= not self.alike
        state.looked_at |= set(state.grouped if self.primed == "after-a-look" else ())

    def run(self, twins: "Twins") -> None:
        before = self.transfer(twins)
        if self.in_place:
            _written_in_place(twins, before)
            twins.theirs.run("overwrite(checkpoint)")
        if self.primed:
            twins.stop_if_state_is_open("named.init-state")
        if not twins.stopped:
            twins.compare_loaded()
        if self.before_scheduler:
            with trusted():  # building a scheduler touches the options, so the judge gets a new one too
                twins.plain.run("schedule = copy.deepcopy(scheduler.state_dict())")
            twins.both(f"scheduler = {SCHEDULERS[twins.state.scheduler]}\nscheduler.load_state_dict(schedule)")

    def transfer(self, twins: "Twins") -> dict[str, Tensor]:
        """Returns the state's tensors as they were just before the load."""
        theirs = twins.theirs
        twins.save(self.direct, "'cpu'" * self.cpu)
        self._edit(twins)
        if self.again:
            twins.load()
        if self.restarts:
            twins.restart(
                "same" if self.alike else "defaults" * self.defaults,
                self.reorder,
                self.regrown,
                not self.before_scheduler,
            )
        if self.primed:
            self._prime(twins)
        elif not (self.direct and self.rewind):  # or the checkpoint may be a view of what strays
            twins.stray()
        if self.after_warm_up:
            theirs.run("lr_scheduler.LinearLR(optimizer)")
        if self.clear:
            theirs.run("for param in params.values(): param.grad = None")
        if self.freeze:
            theirs.run("for param in params.values(): param.requires_grad_(False)")
        before = _tensors(theirs.state()) if self.in_place else {}
        twins.loads += 1
        theirs.run(within("with torch.no_grad()" * self.no_grad, "optimizer.load_state_dict(checkpoint)"))
        if self.freeze:
            _flag(twins, twins.state.frozen)
        return before

    def _edit(self, twins: "Twins") -> None:
        theirs = twins.theirs
        if self.unsorted or self.by_alias:
            require_usual(twins.subject, theirs["checkpoint"])
            theirs.run("checkpoint = cloned(checkpoint)")
        if self.unsorted:
            theirs.run("for group in checkpoint['param_groups']: group['params'] = group['params'][::-1]")
        for names in theirs.aliases.items() if self.by_alias else ():
            if len(saved := [name for name in names if name in theirs["checkpoint"]["state"]]) == 1:
                (other,) = set(names) - set(saved)
                theirs.run(f"checkpoint['state'][{other!r}] = checkpoint['state'].pop({saved[0]!r})")
        if self.shuffle and not goes_unread(twins.subject, theirs["checkpoint"]):
            theirs.run("checkpoint = shuffled(checkpoint)")

    def _prime(self, twins: "Twins") -> None:
        theirs, state = twins.theirs, twins.state
        if self.primed == "beside-some-state":
            twins.stray(sorted(state.with_state)[:1])
        if self.primed == "at-a-rate-of-zero":  # where a warm-up starts
            theirs.run("for group in optimizer.param_groups: group['lr'] = 0.0")
        if self.primed == "after-a-look":
            Look().run(twins)
        stateless = set(state.grouped) - state.with_state
        if thawed := sorted(state.with_state)[-1:] * (self.primed == "after-thawing"):
            _flag(twins, stateless.union(thawed))
            theirs.run("optimizer.init_state()")
        if differs := thawed or stateless != state.frozen:  # the same parameters must have state on both sides
            _flag(twins, stateless)
        theirs.run(
            within(
                "with torch.no_grad()" * (self.primed == "without-grad"),
                *["optimizer.init_state()"] * (1 + (self.primed == "twice")),
            )
        )
        theirs.run("put(params, weights)")
        if differs:
            _flag(twins, state.frozen)
        found = twins.saved_state()
        for name, expected in twins.plain.state().items():
            expect.same(
                f"the state keys of {name!r} after init_state()",
                *(sorted(keys, key=str) for keys in (found.get(name, ()), expected)),
            )


def _flag(twins: "Twins", frozen: set[str]) -> None:
    twins.theirs.run(f"for name, param in params.items(): param.requires_grad_(name not in {sorted(frozen)})")


def _tensors(states: dict[str, Any]) -> dict[str, Tensor]:
    """Without those inside a list or a dict, which may be replaced along with it."""
    entries = ((f"state[{name!r}][{key!r}]", value) for name, state in states.items() for key, value in state.items())
    return {path: value for path, value in entries if isinstance(value, Tensor) and not value.is_sparse}


def _written_in_place(twins: "Twins", before: dict[str, Tensor]) -> None:
    after = _tensors(twins.theirs.state())
    for path, expected in _tensors(twins.plain.state()).items():
        places = {getattr(one[path], "to_local", one[path].detach)().data_ptr() for one in (before, after)}
        expect.interface(len(places) == 1, f"{path} was replaced, not written in place")
        expect.same(f"the tensor that was {path} before the load", before[path], expected)


@dataclass(frozen=True)
class Exchange(Load):
    """The checkpoint goes into PyTorch's named optimizer, and that one's comes back."""

    owner = "named.save.format"
    restarts = True

    def ready(self, state: State) -> bool:
        tied = any(param.alias is not None for param in state.case.params)
        return super().ready(state) and not self.needs(state) and not tied and state.wrapped.differentiable

    def run(self, twins: "Twins") -> None:
        theirs = twins.theirs
        Save().run(twins)
        groups = ", ".join(theirs.group(*group) for group in theirs.layout)
        built = call("PyTorchs", "params", theirs.algorithm, groups and f"[{groups}]", **keywords(twins.options))
        theirs.run(f"pytorchs = {built}")
        theirs.run(f"step_elsewhere(pytorchs, params, {sorted(twins.state.with_state)})")
        theirs.run("pytorchs.load_state_dict(checkpoint)\ncheckpoint = pytorchs.state_dict()")
        twins.restart()
        twins.stray()
        twins.load()
        twins.compare_loaded()


@dataclass(frozen=True)
class LoadPartial(Load):
    owner = "named.load.partial"
    omit: str = owned("named.load.partial", "one-state", by_value=True)
    target: int = index()

    def ready(self, state: State) -> bool:
        return bool(state.with_state)

    def run(self, twins: "Twins") -> None:
        other, first = twins.save_to_edit(), twins.theirs.aliases
        filled = [at for at, group in enumerate(other["param_groups"]) if group["params"]]
        at, names = filled[self.target % len(filled)], [name for name, state in other["state"].items() if state]
        omitted = {
            "one-state": [names[self.target % len(names)]],
            "all-state": names,
            "group-and-state": other["param_groups"][at]["params"],
        }.get(self.omit, [])
        for name in names:
            if first.get(name, name) in [first.get(one, one) for one in omitted]:
                twins.theirs.run(f"del other['state'][{name!r}]")
        if "group" in self.omit:
            twins.theirs.run(f"del other['param_groups'][{':' if self.omit == 'all-groups' else at}]")
        twins.expect_loaded(other)
        twins.load("other")
        twins.compare_loaded()
