"""The worker's side of the optimizer check: it makes a run, records it under a name, and compares it with others."""

import functools
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from conformance.compare import inventory
from conformance.compare.inventory import Inventory
from conformance.errors import Mismatch, UsageError
from conformance.loading import implementation
from conformance.ranks import sending
from conformance.record.store import Record

from .groups import GroupCheck
from .loop import OptimizerLoop, takes_model
from .task import Coupling, OptimizerRequirements, OptimizerTask, ResumedState, requirements_to_try

_MOST_ERRORS = 3


@dataclass
class RunHistory:
    """What a run left after each step, and at each pause."""

    weights: dict[int, Inventory] = field(default_factory=dict)
    state: dict[int, Inventory] = field(default_factory=dict)
    live: dict[int, Inventory] = field(default_factory=dict)
    checkpoints: dict[int, bytes] = field(default_factory=dict)


class OptimizerRuns:
    """Where the optimizer raises, these raise `Mismatch` with its error in one line."""

    def __init__(self, task: OptimizerTask, folder: Path) -> None:
        self.task, self.record = task, Record(folder, dist.get_rank() if task.settings.world_size else 0)
        self._arguments = sending.pickled((task.target, task.options))
        self._builder()  # an import that fails is bad usage

    def find_requirements(self, name: str) -> tuple[OptimizerRequirements, str]:
        """Find a way to drive the optimizer, and put it in words."""
        self._require_optimizer()
        errors: dict[str, bool] = {}
        for requirements in requirements_to_try():
            try:
                history = self._run(self._start(requirements))
            except Exception as error:
                errors[_explain(error)] = isinstance(error, FloatingPointError)
            else:
                self.record.write(name, history)
                self.task = replace(self.task, requirements=requirements)
                return requirements, requirements.describe(takes_model(self._builder()))
        # An overflow comes first: that attempt got further than those that were refused.
        raise Mismatch("\n".join(sorted(errors, key=errors.__getitem__, reverse=True)[:_MOST_ERRORS]))

    def coupling(self) -> Coupling:
        if (of_model := takes_model(self._builder())) or self.task.requirements.one_group:
            return Coupling(untested=f"it is driven with {'the model' if of_model else 'one group'}")
        with _explained():
            return GroupCheck(self._builder, self.task).coupling()

    def train(self, name: str, saving: bool) -> None:
        with _explained():
            history = self._run(self._start(self.task.requirements), saving=saving)
        self.record.write(name, history)

    def weights_differ(self, name: str, expected: str) -> str:
        return _first(self.record.read(name).weights, self.record.read(expected).weights)

    def state_differs(self, name: str, expected: str, second: str) -> tuple[str, str]:
        """Where a run has the state of neither of two others: first where those agree, then where they do not."""
        found, one, other = (self.record.read(run).state for run in (name, expected, second))
        first: dict[bool, str] = {}
        for step in found:
            unlike_other = dict(inventory.differences(found[step], other[step]))
            unsteady = dict(inventory.differences(other[step], one[step]))
            for path, how in inventory.differences(found[step], one[step]):
                if path in unlike_other or path not in other[step]:
                    first.setdefault(path in unsteady, f"at step {step}: {path}: {unsteady.get(path, how)}")
        return first.get(False, ""), first.get(True, "")

    def load(self, saved: str, pause: int) -> dict[str, str]:
        """Returns the state that did not come back."""
        self._whole: RunHistory = self.record.read(saved)
        self._pause = pause
        with _explained():
            self._loop = self._resumed(load=True)
        return inventory.summarise(self._loop.attributes(), self._whole.live[pause])

    def go_on(self, name: str) -> ResumedState:
        with _explained():
            resumed, whole = self._run(self._loop, self._pause, saving=True), self._whole
        self.record.write(name, resumed)
        return ResumedState(
            _first(resumed.state, whole.state),
            inventory.summarise(resumed.state[min(resumed.state)], whole.state[min(resumed.state)]),
            inventory.summarise(resumed.live[self.task.steps], whole.live[self.task.steps]),
        )

    def state_without_effect(self) -> str:
        """A run that skips the load must differ, unless it has nothing to lose but counts."""
        try:
            forgetful = self._run(loop := self._resumed(load=False), self._pause)
        except Exception:
            return ""  # that is a difference too
        if _first(forgetful.weights, self._whole.weights):
            return ""
        state = {path: item for path, item in self._whole.live[self.task.steps].items() if not inventory.is_count(item)}
        return ", ".join(inventory.summarise(loop.attributes(), state))

    def _builder(self) -> Callable[..., Any]:
        """From new copies, since an optimizer may write to an option, or to what its factory closes over."""
        target, options = pickle.loads(self._arguments)
        return functools.partial(_load(target) if isinstance(target, str) else target, **options)

    def _start(self, requirements: OptimizerRequirements) -> OptimizerLoop:
        loop = OptimizerLoop(self._builder(), requirements, self.task.dtype)
        loop.start_scheduler()
        return loop

    def _resumed(self, load: bool) -> OptimizerLoop:
        checkpoint = self._whole.checkpoints[self._pause]
        return OptimizerLoop.resumed(self._builder(), self.task.requirements, self.task.dtype, checkpoint, load)

    def _run(self, loop: OptimizerLoop, done: int = 0, saving: bool = False) -> RunHistory:
        history, every = RunHistory(), self.task.settings.save_every
        saves = (self.task.early_save, self.task.late_save)
        loop.set_mode("train")
        for step in range(done + 1, self.task.steps + 1):
            loop.step(step)
            history.weights[step] = loop.weights()
            if not done and not all(weight.isfinite().all() for weight in history.weights[step].values()):
                raise FloatingPointError("the weights overflow or become NaN: try a smaller learning rate")
            if step % every or (loop.has_modes and step not in (*saves, self.task.last_possible_save)):
                continue
            loop.set_mode("eval")  # in runs that do not save too, because the switch rounds the weights
            if saving:
                history.state[step] = loop.state_dict_contents()
            if saving and not done and step in saves:
                history.checkpoints[step], history.live[step] = loop.save(), loop.attributes()
            loop.set_mode("train")
        if not done and not any(
            inventory.differences(history.weights[self.task.steps], history.weights[self.task.late_save])
        ):
            raise ArithmeticError("the weights do not move: try a larger learning rate")
        history.live[self.task.steps] = loop.attributes()
        return history

    def _require_optimizer(self) -> None:
        """What cannot be built from any parameters is bad usage. What refuses just this dtype is not."""
        errors = []
        for dtype in (self.task.dtype, "float32", "bfloat16"):
            for requirements in (OptimizerRequirements(), OptimizerRequirements(one_group=True, matrices_only=True)):
                try:
                    built = OptimizerLoop(self._builder(), requirements, dtype).optimizer
                except Exception as error:
                    errors.append(_explain(error))
                    continue
                if lacking := [name for name in ("step", "state_dict", "load_state_dict") if not hasattr(built, name)]:
                    raise UsageError(f"it gives a {type(built).__name__}, which has no {', '.join(lacking)}")
                return
        given = f" with {self.task.options}" if self.task.options else ""
        raise UsageError(f"the optimizer cannot be built{given}: {errors[0]}")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Mismatch(_explain(error)) from None


def _first(actual: dict[int, Inventory], expected: dict[int, Inventory]) -> str:
    for step, found in actual.items():
        for path, how in inventory.differences(found, expected[step]):
            return f"at step {step}: {path}: {how}"
    return ""


def _explain(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file, headline = Path(frame.filename), str(error).strip().partition("\n")[0][:300]
    place = (
        "" if file.parent in (Path(__file__).parent, Path()) else f" ({file.parent.name}/{file.name}:{frame.lineno})"
    )
    return f"{type(error).__name__}{headline and ': '}{headline}{place}"


def _load(target: str) -> Callable[..., Any]:
    module, _, name = target.rpartition(":")
    found: Any = functools.reduce(getattr, name.split("."), implementation.import_module(module))
    if not callable(found):
        raise UsageError(
            f"{target} is a {type(found).__name__}: name an optimizer class, or a function that builds one"
        )
    return found
