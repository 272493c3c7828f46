"""Saving a checkpoint and resuming from it, in all the ways that a job might."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from conformance.clauses.ownership import owned
from conformance.clauses.subject import trusted
from conformance.clauses.transcript import within
from conformance.compare import expect

from ..cases import ProgramState
from ..checkpoint_layout import can_read_checkpoint, require_standard_layout
from ..comparisons import compare_after_load, saved_state, stop_if_extra_state
from ..pair import OptimizerPair, RestartOptions
from ..source import SCHEDULERS
from .loading import Load
from .training import Look

INIT_STATE_SITUATIONS = (
    "plainly",
    "twice",
    "after-a-look",
    "beside-some-state",
    "after-thawing",
    "without-grad",
    "at-a-rate-of-zero",
)
_RESUME = "named.load.resume"


@dataclass(frozen=True)
class Resume(Load):
    """Save, and load into an optimizer with wrong options and wrong state. Then compare its `state_dict()`."""

    owner = _RESUME
    rewind: bool = owned(_RESUME, False)  # load into the same optimizer, not a new one
    reorder: bool = owned(_RESUME, False)  # the new one gets parameters and groups in another order
    defaults: bool = owned(_RESUME, False)  # the new one keeps its default options, some of which are integers
    alike: bool = owned(_RESUME, False)  # the new one is built with the options of the first
    shuffle: bool = owned(_RESUME, False)  # the checkpoint is in another order
    freeze: bool = owned(_RESUME, False)  # the parameters are frozen during the load
    clear: bool = owned(_RESUME, False)  # the parameters have no gradients during the load
    again: bool = owned(_RESUME, False)  # the same dict has been loaded before
    direct: bool = owned(_RESUME, False)  # the checkpoint does not go through a file
    cpu: bool = owned(_RESUME, False)  # the file is read with map_location="cpu"
    no_grad: bool = owned(_RESUME, False)
    regrown: bool = owned("named.groups.add", False)  # the new optimizer gets its last group by add_param_group
    in_place: bool = owned("named.load.in-place", False)  # check that the state's tensors are written in place
    primed: str = owned("named.init-state", "", by_value=True)  # the new one gets its state from init_state()
    before_scheduler: bool = owned("named.load.scheduler-order", False)  # the load comes before the new scheduler
    after_warm_up: bool = owned("named.load.scheduler-order", False)  # another scheduler has been built by then
    unsorted: bool = owned("named.load.group-identity", False)  # the names in the saved groups are reversed
    by_alias: bool = owned("named.tied", False)  # a tied parameter's state is under its other name

    @property
    def restarts(self) -> bool:  # type: ignore[override]
        return not self.rewind

    def ready(self, state: ProgramState) -> bool:
        if self._contradicts_itself():
            return False
        if self.reorder and state.scheduler:  # a scheduler knows the groups by position
            return False
        if self.before_scheduler and not state.scheduler:
            return False
        if self.regrown and (len(state.groups) < 2 or not all(state.groups) or state.wrapped.creates_state_in_init):
            return False
        if self.primed and (state.wrapped.sparse or not state.with_state):
            return False
        if self.by_alias and not state.has_tied_state:
            return False
        return not state.with_state or super().ready(state)

    def _contradicts_itself(self) -> bool:
        if self.rewind:
            if self.reorder or self.defaults or self.alike or self.regrown or self.primed or self.before_scheduler:
                return True  # these are about a new optimizer
            if self.again and not self.in_place:
                return True  # training would change a checkpoint that shares memory with the optimizer
            if self.direct and self.in_place:
                return True  # the checkpoint may hold the optimizer's own tensors
        if self.after_warm_up and not self.before_scheduler:
            return True
        return (self.alike and self.defaults) or (self.direct and self.cpu)

    def required_flags(self, state: ProgramState) -> set[str]:
        flags = super().required_flags(state)
        if self.before_scheduler:  # checked even in an implementation that fails `named.load.live-groups`
            flags.discard("live_groups")
        return flags

    def update_state(self, state: ProgramState) -> None:
        super().update_state(state)
        if self.alike:
            state.rebuilt = False
        if self.primed == "after-a-look":
            state.looked_at.update(state.grouped)

    def run(self, pair: OptimizerPair) -> None:
        pair.save(self.direct, self.cpu)
        self._edit_checkpoint(pair)
        if self.again:
            pair.load()
        self._prepare_optimizer(pair)
        tensors_before = {}
        if self.in_place:
            tensors_before = _state_tensors(pair.tested.state_by_name())
        self._load(pair)

        if self.in_place:
            _expect_written_in_place(pair, tensors_before)
            pair.tested.run("overwrite(checkpoint)")
        if self.primed:
            stop_if_extra_state(pair, "named.init-state")
        if not pair.stopped:
            compare_after_load(pair)
        if self.before_scheduler:
            with trusted():  # building a scheduler changes the options, so the plain optimizer gets a new one too
                pair.plain.run("schedule = copy.deepcopy(scheduler.state_dict())")
            pair.run_on_both(f"scheduler = {SCHEDULERS[pair.state.scheduler]}\nscheduler.load_state_dict(schedule)")

    def _edit_checkpoint(self, pair: OptimizerPair) -> None:
        tested = pair.tested
        if self.unsorted or self.by_alias:
            require_standard_layout(pair.subject, tested["checkpoint"])
            tested.run("checkpoint = cloned(checkpoint)")
        if self.unsorted:
            tested.run("for group in checkpoint['param_groups']: group['params'] = group['params'][::-1]")
        if self.by_alias:
            _move_state_to_other_names(pair)
        if self.shuffle and can_read_checkpoint(pair.subject, tested["checkpoint"]):
            tested.run("checkpoint = shuffled(checkpoint)")

    def _prepare_optimizer(self, pair: OptimizerPair) -> None:
        if self.restarts:
            options: RestartOptions = "wrong"
            if self.alike:
                options = "same"
            elif self.defaults:
                options = "defaults"
            pair.restart(options, self.reorder, add_last_group=self.regrown, with_scheduler=not self.before_scheduler)
        if self.primed:
            _call_init_state(pair, self.primed)
        elif not (self.direct and self.rewind):  # there the checkpoint may hold the optimizer's own tensors
            pair.perturb_optimizer_state()
        if self.after_warm_up:
            pair.tested.run("lr_scheduler.LinearLR(optimizer)")
        if self.clear:
            pair.tested.run("for param in params.values(): param.grad = None")
        if self.freeze:
            pair.tested.run("for param in params.values(): param.requires_grad_(False)")

    def _load(self, pair: OptimizerPair) -> None:
        source = "optimizer.load_state_dict(checkpoint)"
        if self.no_grad:
            source = within("with torch.no_grad()", source)
        pair.loads += 1
        pair.tested.run(source)
        if self.freeze:
            _freeze_only(pair, pair.state.frozen)


def _move_state_to_other_names(pair: OptimizerPair) -> None:
    saved = pair.tested["checkpoint"]["state"]
    for alias, name in pair.tested.aliases.items():
        if name in saved and alias not in saved:
            pair.tested.run(f"checkpoint['state'][{alias!r}] = checkpoint['state'].pop({name!r})")
        elif alias in saved and name not in saved:
            pair.tested.run(f"checkpoint['state'][{name!r}] = checkpoint['state'].pop({alias!r})")


def _call_init_state(pair: OptimizerPair, situation: str) -> None:
    """Afterwards each parameter must have the state keys that it has in the plain optimizer."""
    tested, state = pair.tested, pair.state
    with_state = sorted(state.with_state)
    without_state = set(state.grouped) - state.with_state
    if situation == "beside-some-state":
        pair.perturb_optimizer_state(with_state[:1])
    elif situation == "at-a-rate-of-zero":  # where a warm-up starts
        tested.run("for group in optimizer.param_groups: group['lr'] = 0.0")
    elif situation == "after-a-look":
        Look().run(pair)
    elif situation == "after-thawing":
        _freeze_only(pair, without_state.union(with_state[-1:]))
        tested.run("optimizer.init_state()")

    source = "optimizer.init_state()"
    if situation == "twice":
        source += "\noptimizer.init_state()"
    elif situation == "without-grad":
        source = within("with torch.no_grad()", source)
    # The same parameters must have state on both sides, so the others are frozen during the call.
    must_refreeze = situation == "after-thawing" or without_state != state.frozen
    if must_refreeze:
        _freeze_only(pair, without_state)
    tested.run(source)
    tested.run("copy_weights(params, weights)")
    if must_refreeze:
        _freeze_only(pair, state.frozen)

    found = saved_state(pair)
    for name, expected in pair.plain.state_by_name().items():
        keys = sorted(found.get(name, ()), key=str)
        expect.same(f"the state keys of {name!r} after init_state()", keys, sorted(expected, key=str))


def _freeze_only(pair: OptimizerPair, frozen: set[str]) -> None:
    pair.tested.run(f"for name, param in params.items(): param.requires_grad_(name not in {sorted(frozen)})")


def _state_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """The dense tensors, by path. Those inside a list or a dict are left out: a load may replace the container."""
    tensors = {}
    for name, entry in state.items():
        for key, value in entry.items():
            if isinstance(value, Tensor) and not value.is_sparse:
                tensors[f"state[{name!r}][{key!r}]"] = value
    return tensors


def _address(tensor: Any) -> int:
    if hasattr(tensor, "to_local"):
        return tensor.to_local().data_ptr()
    return tensor.data_ptr()


def _expect_written_in_place(pair: OptimizerPair, before: dict[str, Tensor]) -> None:
    after = _state_tensors(pair.tested.state_by_name())
    for path, expected in _state_tensors(pair.plain.state_by_name()).items():
        expect.interface(_address(before[path]) == _address(after[path]), f"{path} was replaced, not written in place")
        expect.same(f"the tensor that was {path} before the load", before[path], expected)
