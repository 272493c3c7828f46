"""The optimizer's loop as a trainer: it counts its steps, switches modes around a save, and keeps the state it sees."""

import functools
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.compare import inventory
from conformance.compare.inventory import Inventory
from conformance.errors import Mismatch, UsageError
from conformance.loading import implementation
from conformance.ranks import sending

from .loop import OptimizerLoop
from .task import OptimizerTask


class OptimizerFactory:
    """An import that fails is bad usage, so the constructor tries it."""

    def __init__(self, task: OptimizerTask) -> None:
        self._arguments = sending.pickled((task.target, task.options))
        self.new_builder()

    def new_builder(self) -> Callable[..., Any]:
        """From new copies, since an optimizer may write to an option, or to what its factory closes over."""
        target, options = pickle.loads(self._arguments)
        if isinstance(target, str):
            target = _import(target)
        return functools.partial(target, **options)


@dataclass
class StateHistory:
    """What the optimizer held during a run. `state_dicts` has the steps after which it may be saved."""

    state_dicts: dict[int, Inventory] = field(default_factory=dict)
    final_attributes: Inventory = field(default_factory=dict)


class OptimizerTrainer:
    """With `calls_state_dict`, it calls that after each step where it is allowed."""

    def __init__(
        self, loop: OptimizerLoop, task: OptimizerTask, calls_state_dict: bool = False, steps_done: int = 0
    ) -> None:
        self.loop, self._task, self._calls_state_dict = loop, task, calls_state_dict
        self.history = StateHistory()
        self.weights: Inventory = {}  # after the last step
        self._steps_done = steps_done
        self._is_resumed = steps_done > 0
        self._weights_at_late_save: Inventory = {}
        self._is_in_train_mode = False

    @classmethod
    def started(cls, factory: OptimizerFactory, task: OptimizerTask, calls_state_dict: bool) -> "OptimizerTrainer":
        loop = OptimizerLoop(factory.new_builder(), task.requirements, task.dtype)
        loop.start_scheduler()
        return cls(loop, task, calls_state_dict)

    def step(self) -> None:
        """If a save may follow, it leaves the optimizer in `eval` mode."""
        self._enter_train_mode()
        self._steps_done += 1
        self.loop.step(self._steps_done)
        self.weights = self.loop.weights()
        if not self._is_resumed and not all(weight.isfinite().all() for weight in self.weights.values()):
            raise FloatingPointError("the weights overflow or become NaN: try a smaller learning rate")
        if self._steps_done == self._task.late_save:
            self._weights_at_late_save = self.weights
        if self._may_save():
            self.loop.set_mode("eval")  # in runs that do not save too, because the switch rounds the weights
            self._is_in_train_mode = False
            if self._calls_state_dict:
                self.history.state_dicts[self._steps_done] = self.loop.state_dict_contents()

    def finish(self) -> None:
        self._enter_train_mode()
        if not self._is_resumed and not any(inventory.differences(self.weights, self._weights_at_late_save)):
            raise ArithmeticError("the weights do not move: try a larger learning rate")
        self.history.final_attributes = self.loop.attributes()

    def _enter_train_mode(self) -> None:
        if not self._is_in_train_mode:
            self.loop.set_mode("train")
            self._is_in_train_mode = True

    def _may_save(self) -> bool:
        task = self._task
        if self.loop.has_modes:  # real runs switch modes rarely
            return self._steps_done in (task.early_save, task.late_save, task.last_possible_save)
        return self._steps_done % task.settings.save_every == 0


@contextmanager
def errors_in_one_line() -> Iterator[None]:
    """Turns what the optimizer raises into a `Mismatch`."""
    try:
        yield
    except Exception as error:
        raise Mismatch(in_one_line(error)) from None


def in_one_line(error: Exception) -> str:
    """Its type, the start of its message, and the file that raised it unless that is ours."""
    text = type(error).__name__
    headline = str(error).strip().partition("\n")[0][:300]
    if headline:
        text += f": {headline}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    file = Path(frame.filename)
    if file.parent not in (Path(__file__).parent, Path()):
        text += f" ({file.parent.name}/{file.name}:{frame.lineno})"
    return text


def _import(target: str) -> Callable[..., Any]:
    module, _, name = target.rpartition(":")
    found: Any = implementation.import_module(module)
    for attribute in name.split("."):
        found = getattr(found, attribute)
    if not callable(found):
        raise UsageError(
            f"{target} is a {type(found).__name__}: name an optimizer class, or a function that builds one"
        )
    return found
