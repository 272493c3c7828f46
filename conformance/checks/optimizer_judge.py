"""The worker's side of the optimizer check: the uninterrupted run, the resumed runs and the two controls."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import implementation
from ..compare import inventory
from ..compare.inventory import Inventory
from ..errors import UsageError
from .finding import Finding, Status
from .optimizer_loop import Concessions, OptimizerLoop, concessions_to_try

_MOST_ERRORS = 3
_LATENT = "state differs"  # told only if no pause shows it in the weights


@dataclass
class Course:
    """What a run left after each step, and at each pause."""

    weights: dict[int, Inventory] = field(default_factory=dict)
    state: dict[int, Inventory] = field(default_factory=dict)
    live: dict[int, Inventory] = field(default_factory=dict)
    checkpoints: dict[int, bytes] = field(default_factory=dict)


class OptimizerJudge:
    """One optimizer in one dtype. `judge` follows a `rehearse` that met no obstacle."""

    def __init__(self, target: str | Callable[..., Any], options: dict[str, Any], dtype: str, steps: int) -> None:
        self.build = functools.partial(_load(target) if isinstance(target, str) else target, **options)
        self.dtype, self.steps = dtype, steps
        # Odd, to fall between the refreshes of a preconditioner. After one step, lazy state may be half made.
        self.pauses = (steps // 2 | 1, 1)
        self.concessions = Concessions()
        self.undisturbed = Course()

    def rehearse(self) -> Finding | None:
        """Find a way to drive the optimizer, and run the first control: two uninterrupted runs must agree."""
        self._require_optimizer()
        errors: dict[str, None] = {}
        for self.concessions in concessions_to_try():
            try:
                self.undisturbed = self._run(self._start())
            except Exception as error:
                errors[_explain(error)] = None
                continue
            if difference := _first(self._run(self._start()).weights, self.undisturbed.weights):
                return self._finding("incomplete", f"two uninterrupted runs disagree {difference}")
            return None
        reasons = "\n".join(list(errors)[:_MOST_ERRORS])
        return Finding(self.dtype, "incomplete", f"it does not train, even without a checkpoint: {reasons}")

    def judge(self) -> Finding:
        try:
            whole = self._run(self._start(), saving=True)
        except Exception as error:
            return self._failure("raises", f"it cannot be saved: {_explain(error)}")
        if difference := _first(whole.weights, self.undisturbed.weights):
            return self._failure("diverges", f"calling state_dict() changes the run {difference}")
        findings = [self._resume(whole, pause) for pause in self.pauses]
        worst = min(findings, key=lambda one: (one.status != "failed", one.status == "passed", one.symptom == _LATENT))
        if worst.status != "passed":
            return worst
        if idle := self._state_without_effect(whole, self.pauses[0]):
            reason = f"a run that skips the load has the same weights, so {idle} was not put to the test"
            return self._finding("incomplete", f"{reason}: try more steps, or a larger learning rate")
        return worst

    def _resume(self, whole: Course, pause: int) -> Finding:
        lost: dict[str, str] = {}
        doing = "loading"
        try:
            loop = OptimizerLoop.resumed(self.build, self.concessions, self.dtype, whole.checkpoints[pause], load=True)
            lost = inventory.summarise(loop.live_state(), whole.live[pause])
            doing = "stepping"
            resumed = self._run(loop, pause, saving=True)
        except Exception as error:
            return self._failure("raises", f"resumed after step {pause}, {doing} raises {_explain(error)}", lost)
        if difference := _first(resumed.weights, whole.weights):
            # Some losses show only later, as that of a group which the scheduler no longer reaches.
            lost = lost or inventory.summarise(resumed.state[min(resumed.state)], whole.state[min(resumed.state)])
            return self._failure("diverges", f"resumed after step {pause}, it diverges {difference}", lost)
        if difference := _first(resumed.state, whole.state):
            if unsteady := _first(self._run(self._start(), saving=True).state, whole.state):
                return self._finding("incomplete", f"two uninterrupted runs disagree {unsteady}")
            reason = f"resumed after step {pause}, the weights agree so far, but the state differs {difference}"
            return self._failure(_LATENT, reason, lost)
        # Scratch values have caught up by now. What has not may matter in a longer run.
        lasting = inventory.summarise(resumed.live[self.steps], whole.live[self.steps])
        reason = f"resumed after step {self.pauses[1]} or {self.pauses[0]}, it is exact up to step {self.steps}"
        return self._finding("passed", reason, {name: how for name, how in lost.items() if name in lasting})

    def _state_without_effect(self, whole: Course, pause: int) -> str:
        """The second control: a run that skips the load must differ, unless it has nothing to lose but counts."""
        try:
            loop = OptimizerLoop.resumed(self.build, self.concessions, self.dtype, whole.checkpoints[pause], load=False)
            forgetful = self._run(loop, pause)
        except Exception:
            return ""  # that is a difference too
        if _first(forgetful.weights, whole.weights):
            return ""
        state = {path: item for path, item in whole.live[self.steps].items() if not inventory.is_count(item)}
        return ", ".join(inventory.summarise(loop.live_state(), state))

    def _start(self) -> OptimizerLoop:
        loop = OptimizerLoop(self.build, self.concessions, self.dtype)
        loop.start_scheduler()
        return loop

    def _run(self, loop: OptimizerLoop, done: int = 0, saving: bool = False) -> Course:
        course = Course()
        loop.switch("train")
        for step in range(done + 1, self.steps + 1):
            loop.step(step)
            course.weights[step] = loop.weights()
            if not done and not all(weight.isfinite().all() for weight in course.weights[step].values()):
                raise FloatingPointError("the weights overflow or become NaN: try a smaller learning rate")
            if loop.has_modes and step not in (*self.pauses, self.steps):
                continue
            loop.switch("eval")  # in runs that do not save too, because the switch rounds the weights
            if saving:
                course.state[step] = loop.saved_state()
            if saving and not done and step in self.pauses:
                course.checkpoints[step], course.live[step] = loop.save(), loop.live_state()
            loop.switch("train")
        if not done and not any(inventory.differences(course.weights[self.steps], course.weights[self.pauses[0]])):
            raise ArithmeticError("the weights do not move: try a larger learning rate")
        course.live[self.steps] = loop.live_state()
        return course

    def _require_optimizer(self) -> None:
        """What cannot be built from any parameters is bad usage. What refuses just this dtype is not."""
        errors = []
        for dtype in (self.dtype, "float32", "bfloat16"):
            for concessions in (Concessions(), Concessions(one_group=True, matrices_only=True)):
                try:
                    built = OptimizerLoop(self.build, concessions, dtype).optimizer
                except Exception as error:
                    errors.append(_explain(error))
                    continue
                if lacking := [name for name in ("step", "state_dict", "load_state_dict") if not hasattr(built, name)]:
                    raise UsageError(f"it gives a {type(built).__name__}, which has no {', '.join(lacking)}")
                return
        given = f" with {self.build.keywords}" if self.build.keywords else ""
        raise UsageError(f"the optimizer cannot be built{given}: {errors[0]}")

    def _finding(self, status: Status, reason: str, lost: dict[str, str] | None = None) -> Finding:
        return Finding(self.dtype, status, reason, lost or {}, str(self.concessions))

    def _failure(self, symptom: str, reason: str, lost: dict[str, str] | None = None) -> Finding:
        return Finding(self.dtype, "failed", reason, lost or {}, str(self.concessions), symptom)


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
    found: Any = functools.reduce(getattr, name.split("."), implementation.load(module))
    if not callable(found):
        raise UsageError(
            f"{target} is a {type(found).__name__}: name an optimizer class, or a function that builds one"
        )
    return found
