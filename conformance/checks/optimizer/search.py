"""Finds out how the optimizer must be driven, and whether its groups are coupled. It builds many in one process."""

from dataclasses import replace

from conformance.errors import Mismatch, UsageError

from .groups import GroupCheck
from .loop import OptimizerLoop, takes_model
from .task import Coupling, OptimizerRequirements, OptimizerTask, requirements_to_try
from .trainer import OptimizerFactory, OptimizerTrainer, errors_in_one_line, in_one_line

_MOST_ERRORS = 3


class RequirementSearch:
    def __init__(self, task: OptimizerTask) -> None:
        self._task = task
        self._factory = OptimizerFactory(task)

    def find_requirements(self) -> tuple[OptimizerRequirements, str]:
        """The fewest with which it trains, and their description. Raises `Mismatch` if it trains with none."""
        self._require_optimizer()
        overflows, other_errors = [], []
        for requirements in requirements_to_try():
            task = replace(self._task, requirements=requirements)
            try:
                trainer = OptimizerTrainer.started(self._factory, task, calls_state_dict=False)
                for _ in range(task.steps):
                    trainer.step()
                trainer.finish()
            except FloatingPointError as error:
                overflows.append(in_one_line(error))
            except Exception as error:
                other_errors.append(in_one_line(error))
            else:
                self._task = task
                return requirements, requirements.describe(takes_model(self._factory.new_builder()))
        # An overflow comes first: that attempt got further than those that were refused.
        errors = list(dict.fromkeys(overflows + other_errors))
        raise Mismatch("\n".join(errors[:_MOST_ERRORS]))

    def coupling(self) -> Coupling:
        """After `find_requirements`."""
        if takes_model(self._factory.new_builder()):
            return Coupling(untested="it is driven with the model")
        if self._task.requirements.one_group:
            return Coupling(untested="it is driven with one group")
        with errors_in_one_line():
            return GroupCheck(self._factory.new_builder, self._task).coupling()

    def _require_optimizer(self) -> None:
        """What cannot be built from any parameters is bad usage. What refuses just this dtype is not."""
        errors = []
        for dtype in (self._task.dtype, "float32", "bfloat16"):
            for requirements in (OptimizerRequirements(), OptimizerRequirements(one_group=True, matrices_only=True)):
                try:
                    optimizer = OptimizerLoop(self._factory.new_builder(), requirements, dtype).optimizer
                except Exception as error:
                    errors.append(in_one_line(error))
                    continue
                lacking = [name for name in ("step", "state_dict", "load_state_dict") if not hasattr(optimizer, name)]
                if lacking:
                    raise UsageError(f"it gives a {type(optimizer).__name__}, which has no {', '.join(lacking)}")
                return
        given = f" with {self._task.options}" if self._task.options else ""
        raise UsageError(f"the optimizer cannot be built{given}: {errors[0]}")
