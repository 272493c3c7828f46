"""Saving a checkpoint, and loading a valid one."""

from dataclasses import dataclass

from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call
from conformance.compare import expect
from conformance.errors import about_saved_state

from ..cases import Op, ProgramState
from ..checkpoint_layout import require_standard_layout
from ..comparisons import compare_after_load, compare_checkpoint, copy_into_plain, nonempty_state
from ..helpers import Checkpoint
from ..pair import OptimizerPair
from ..source import group_list_source, options_source

OMISSIONS = ("one-state", "all-state", "one-group", "group-and-state", "all-groups")


@dataclass(frozen=True)
class Save(Op):
    """`state_dict()` must hold the plain optimizer's state and groups, under the parameters' names."""

    owner = "named.save.format"

    def ready(self, state: ProgramState) -> bool:
        return bool(state.with_state) or not state.wrapped.stateful

    def run(self, pair: OptimizerPair) -> None:
        pair.save()
        checkpoint = pair.tested["checkpoint"]
        require_standard_layout(pair.subject, checkpoint)
        compare_checkpoint(pair, checkpoint)
        for group in checkpoint["param_groups"]:
            with about_saved_state():
                expect.same("a saved group's names", group["params"], sorted(set(group["params"])))


class Load(Op):
    """The base of all operations that load a checkpoint."""

    restarts = False  # whether it loads into a new optimizer
    looked_at = False  # whether the new optimizer's state is read before the load

    def ready(self, state: ProgramState) -> bool:
        if state.wrapped.creates_state_in_init and set(state.grouped) - state.with_state:
            return False  # a new optimizer would have state for more parameters than the checkpoint
        return bool(state.with_state)

    def required_flags(self, state: ProgramState) -> set[str]:
        flags = set()
        if not state.with_state or state.looked_at - state.with_state:
            flags.add("stateless")
        if state.scheduler:
            flags.add("live_groups")
        if state.with_state and state.has_other_dtypes:
            flags.add("precision")
        if state.has_ambiguous_groups:
            flags.add("identity")
        return flags

    def update_state(self, state: ProgramState) -> None:
        state.used_flags.add("live_groups")
        state.loaded = True
        if self.restarts:
            state.rebuilt = True
            state.has_step_hooks = False
            state.looked_at = set()
            if self.looked_at:
                state.looked_at.update(state.grouped)


@dataclass(frozen=True)
class Exchange(Load):
    """Load the checkpoint into PyTorch's named optimizer, and resume from the one that it then saves."""

    owner = "named.save.format"
    restarts = True

    def ready(self, state: ProgramState) -> bool:
        if self.required_flags(state) or state.case.tied_params:  # PyTorch's own gets these wrong
            return False
        return super().ready(state) and state.wrapped.has_differentiable_option

    def run(self, pair: OptimizerPair) -> None:
        tested = pair.tested
        Save().run(pair)
        groups = group_list_source(tested.group_specs)
        options = options_source(pair.options)
        constructor = call("TorchNamedOptimizer", "params", tested.wrapped_class_source, groups, **options)
        tested.run(f"torch_named = {constructor}")
        tested.run(f"perturb_optimizer_state(torch_named, params, {sorted(pair.state.with_state)})")
        tested.run("torch_named.load_state_dict(checkpoint)\ncheckpoint = torch_named.state_dict()")
        pair.restart()
        pair.perturb_optimizer_state()
        pair.load()
        compare_after_load(pair)


@dataclass(frozen=True)
class LoadPartial(Load):
    """Load a checkpoint with other values that lacks some state or groups. Only what it holds may change."""

    owner = "named.load.partial"
    omit: str = owned("named.load.partial", "one-state", by_value=True)
    target: int = index()

    def ready(self, state: ProgramState) -> bool:
        return bool(state.with_state)

    def run(self, pair: OptimizerPair) -> None:
        tested = pair.tested
        other = pair.save_to_edit()
        nonempty_groups = [at for at, group in enumerate(other["param_groups"]) if group["params"]]
        group_index = nonempty_groups[self.target % len(nonempty_groups)]
        omitted = tested.first_names(self._names_to_omit(other, group_index))
        for name in nonempty_state(other):
            if tested.first_name(name) in omitted:
                tested.run(f"del other['state'][{name!r}]")
        if self.omit == "all-groups":
            tested.run("del other['param_groups'][:]")
        elif self.omit in ("one-group", "group-and-state"):
            tested.run(f"del other['param_groups'][{group_index}]")
        copy_into_plain(pair, other)
        pair.load("other")
        compare_after_load(pair)

    def _names_to_omit(self, checkpoint: Checkpoint, group_index: int) -> list[str]:
        names = list(nonempty_state(checkpoint))
        omitted = {
            "one-state": [names[self.target % len(names)]],
            "all-state": names,
            "group-and-state": checkpoint["param_groups"][group_index]["params"],
        }
        return omitted.get(self.omit, [])
