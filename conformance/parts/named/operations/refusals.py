"""Loading a checkpoint that is damaged, or that comes before the optimizer has state. The run goes on afterwards."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from conformance import causes
from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.compare import expect
from conformance.errors import Inapplicable

from ..cases import ProgramState
from ..checkpoint_layout import can_read_checkpoint
from ..comparisons import compare_after_load, nonempty_state
from ..helpers import Checkpoint
from ..pair import OptimizerPair
from .loading import Load
from .training import Look

T = TypeVar("T")

# A "key" is in a parameter's state, and an "option" in a group.
KEY_FLAWS = ("missing-key", "missing-option", "extra-key", "extra-option", "renamed-key", "renamed-option")
NON_TENSORS = {"number": "1.0", "list": "{}.tolist()", "none": "None"}
CHECKPOINT_FLAWS = (*KEY_FLAWS, *NON_TENSORS)
RESHAPES: dict[str, Callable[[list[int]], list[int]]] = {
    "longer": lambda shape: [*shape[:-1], sum(shape[-1:]) + 1],
    "scalar": lambda shape: [],
    "row": lambda shape: shape[1:],
    "ones": lambda shape: [1] * len(shape),
    "leading-one": lambda shape: [1, *shape],
    "flat": lambda shape: [math.prod(shape)],
    "transposed": lambda shape: shape[::-1],
    "shorter": lambda shape: [max(size - 1, 0) for size in shape[:1]] + shape[1:],
}
_UNKNOWN_KEYS = ("stranger", "final_lr", "own_momentum")


def pick(items: Iterable[T], index: int) -> T:
    """The index wraps around."""
    choices = list(items)
    if not choices:
        raise Inapplicable("there is nothing to damage")
    return choices[index % len(choices)]


def _tensors_by_source(other: Checkpoint) -> dict[str, Tensor]:
    tensors = {}
    for name, state in other["state"].items():
        for key, value in state.items():
            if isinstance(value, Tensor):
                tensors[f"other['state'][{name!r}][{key!r}]"] = value
    return tensors


class RefusableLoad(Load):
    """The base of the loads that an implementation must or may refuse."""

    def update_state(self, state: ProgramState) -> None:
        super().update_state(state)
        state.used_flags.add("atomic_loads")


def _expect_refusal(pair: OptimizerPair, what: str, checkpoint: str, error: type[Exception]) -> None:
    refused = pair.try_load(what, checkpoint, error)
    expect.that(refused, f"{what} was accepted, and must be refused", causes.ACCEPTED_CHECKPOINT)


def recover_and_compare(pair: OptimizerPair) -> None:
    """Without `atomic_loads`, a refused load may leave anything behind. So the valid checkpoint is loaded first."""
    if not pair.case.atomic_loads:
        pair.load()
    compare_after_load(pair)


@dataclass(frozen=True)
class LoadDamaged(RefusableLoad):
    """A checkpoint with a missing, extra or renamed key, or with something else for a tensor, must be refused."""

    owner = "named.load.mismatch"
    flaw: str = owned("named.load.mismatch", "missing-key", by_value=True)
    target: int = index()
    key: int = index()

    def ready(self, state: ProgramState) -> bool:
        return bool(state.with_state) and (self.flaw in KEY_FLAWS or state.wrapped.keeps_tensors)

    def run(self, pair: OptimizerPair) -> None:
        other = pair.save_to_edit()
        if self.flaw in NON_TENSORS:
            self._replace_tensor(pair, other)
            _expect_refusal(pair, f"a checkpoint with no tensor ({self.flaw}) for a tensor", "other", AssertionError)
        else:
            damage = self._damage_key(pair, other)
            _expect_refusal(pair, f"a checkpoint with a {damage}", "other", ValueError)
        recover_and_compare(pair)

    def _replace_tensor(self, pair: OptimizerPair, other: Checkpoint) -> None:
        paths = [path for path, value in _tensors_by_source(other).items() if type(value) is Tensor]
        path = pick(paths, self.target + self.key)
        replacement = NON_TENSORS[self.flaw].format(f"{path}.to_dense()")
        pair.tested.run(f"{path} = {replacement}")

    def _damage_key(self, pair: OptimizerPair, other: Checkpoint) -> str:
        """Returns a description of the damage."""
        if self.flaw.endswith("key"):
            name = pick(nonempty_state(other), self.target)
            entry = f"other['state'][{name!r}]"
            keys = list(other["state"][name])
        else:
            at = self.target % len(other["param_groups"])
            entry = f"other['param_groups'][{at}]"
            # Not a scheduler's keys, which a checkpoint may have or lack.
            required = (*pair.plain.optimizer.defaults, "note")
            keys = [key for key in other["param_groups"][at] if key in required]
        key = pick(keys, self.key)
        unknown_key = pick(_UNKNOWN_KEYS, self.key)
        flaw = self.flaw
        if flaw == "missing-key" and len(keys) == 1:  # an empty entry counts as no state, which a load may accept
            flaw = "renamed-key"

        if flaw.startswith("missing"):
            pair.tested.run(f"del {entry}[{key!r}]")
        elif flaw.startswith("extra"):
            pair.tested.run(f"{entry}[{unknown_key!r}] = {entry}[{key!r}]")
        else:
            pair.tested.run(f"{entry}[{unknown_key!r}] = {entry}.pop({key!r})")
        if pair.case.atomic_loads:  # a load may add this key to a group, and a refused one must not leave it there
            pair.tested.run("for group in other['param_groups']: group.setdefault('initial_lr', 0.4)")
        return f"{flaw} ({key!r})"


@dataclass(frozen=True)
class LoadReshaped(RefusableLoad):
    """A checkpoint in which one state tensor has another shape must be refused."""

    owner = "named.load.shape"
    how: str = owned("named.load.shape", "longer", by_value=True)
    target: int = index()

    def ready(self, state: ProgramState) -> bool:
        for param in state.case.params:
            if param.name in state.with_state and self._changes(param.shape):
                return state.wrapped.keeps_tensors
        return False

    def run(self, pair: OptimizerPair) -> None:
        tensors = _tensors_by_source(pair.save_to_edit())
        paths = [path for path, tensor in tensors.items() if self._changes(tensor.shape)]
        path = pick(paths, self.target)
        shape = list(tensors[path].shape)
        wrong_shape = RESHAPES[self.how](shape)
        pair.tested.run(f"{path} = torch.ones({wrong_shape}, dtype={path}.dtype, device=device)")
        _expect_refusal(pair, f"state of shape {wrong_shape} for {shape}", "other", ValueError)
        recover_and_compare(pair)

    def _changes(self, shape: tuple[int, ...]) -> bool:
        return RESHAPES[self.how](list(shape)) != list(shape)


@dataclass(frozen=True)
class LoadTooEarly(RefusableLoad):
    """A new optimizer without state must refuse the checkpoint, and must load it once it has state."""

    owner = "named.load.uninitialised"
    restarts = True
    stepped: bool = owned("named.load.uninitialised", False)  # without gradients, which creates no state
    looked_at: bool = owned("named.load.uninitialised", False)

    def ready(self, state: ProgramState) -> bool:
        return bool(state.with_state) and not state.wrapped.creates_state_in_init

    def run(self, pair: OptimizerPair) -> None:
        pair.save()
        pair.restart()
        if self.stepped:
            pair.perturb_optimizer_state([])
        if self.looked_at:
            Look().run(pair)
        _expect_refusal(pair, "a load before any state exists", "checkpoint", ValueError)
        pair.perturb_optimizer_state()
        pair.load()
        compare_after_load(pair)


@dataclass(frozen=True)
class LoadAhead(RefusableLoad):
    """A new optimizer in which one parameter has no state yet must load all of the checkpoint, or refuse it."""

    owner = "named.load.missing-state"
    restarts = True
    target: int = index()
    looked_at: bool = owned("named.load.missing-state", False)
    frozen: bool = owned("named.load.missing-state", False)  # that parameter is frozen during the load
    damaged: bool = owned("named.load.missing-state", False)  # a damaged checkpoint is tried first
    overwritten: bool = owned("named.load.in-place", False)  # the checkpoint is overwritten after the load

    def ready(self, state: ProgramState) -> bool:
        return len(state.with_state) > 1 and not state.wrapped.creates_state_in_init

    def run(self, pair: OptimizerPair) -> None:
        name = pick(sorted(pair.state.with_state), self.target)
        pair.save()
        pair.restart()
        pair.perturb_optimizer_state(pair.state.with_state - {name})
        if self.looked_at:
            Look().run(pair)
        if self.damaged and can_read_checkpoint(pair.subject, pair.tested["checkpoint"]):
            pair.tested.run("other = cloned(checkpoint); other['param_groups'][-1]['stranger'] = 1")
            _expect_refusal(pair, "a checkpoint with an extra option", "other", ValueError)
        if self.frozen:
            pair.tested.run(f"params[{name!r}].requires_grad_(False)")
        refused = pair.try_load(f"a checkpoint with state for {name!r}, which has none here,", "checkpoint")
        if self.frozen:
            pair.tested.run(f"params[{name!r}].requires_grad_({name not in pair.state.frozen})")
        if refused:
            pair.perturb_optimizer_state([name])
            pair.load()
        if self.overwritten:
            pair.tested.run("overwrite(checkpoint)")
        compare_after_load(pair)
