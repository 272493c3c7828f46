"""A rank's side of one run. It answers the calls of `LoopDriver`, and afterwards compares the optimizer's state."""

from pathlib import Path

import torch.distributed as dist

from conformance.compare import inventory
from conformance.compare.inventory import Inventory
from conformance.record.recorder import Recorder
from conformance.record.records import RankFacts
from conformance.record.store import Record

from .loop import OptimizerLoop
from .task import LostState, OptimizerPlan, OptimizerTask, ResumedState
from .trainer import OptimizerFactory, OptimizerTrainer, StateHistory, errors_in_one_line


class OptimizerRank:
    """Where the optimizer raises, the methods raise `Mismatch` with its error in one line.

    The recorder's probes are not installed, so the record has only the weights. They would hook into the optimizer that
    is under test, and make a fault of a gradient or an option that never reaches the weights.
    """

    def __init__(self, task: OptimizerTask, plan: OptimizerPlan, folder: Path) -> None:
        self._task, self._plan, self._folder = task, plan, folder
        self._rank = dist.get_rank() if task.settings.world_size else 0
        self._factory = OptimizerFactory(task)
        self._recorder = Recorder(plan.probes, folder, self._rank)

    def build(self) -> RankFacts:
        """A restart builds its optimizer in `load`, since a constructor may copy the weights."""
        if self._plan.start is None:
            with errors_in_one_line():
                self._trainer = OptimizerTrainer.started(self._factory, self._task, calls_state_dict=self._plan.saves)
        return self._recorder.facts

    def step(self, batch: object) -> None:
        """The loop draws its own inputs."""
        self._recorder.begin_update()
        with errors_in_one_line():
            self._trainer.step()
        self._recorder.end_update(self._trainer.weights)

    def save(self, folder: Path) -> None:
        with errors_in_one_line():
            checkpoint = self._trainer.loop.save()
            attributes = self._trainer.loop.attributes()
        self._files(folder).write("checkpoint", checkpoint)
        self._files(folder).write("attributes", attributes)

    def load(self, folder: Path) -> str:
        """Returns no refusal, since an optimizer must load its own checkpoint."""
        task, start, loads = self._task, self._plan.start, not self._plan.skips_load
        assert start is not None
        checkpoint = self._files(folder).read("checkpoint")
        self._saved_attributes: Inventory = self._files(folder).read("attributes")
        with errors_in_one_line():
            loop = OptimizerLoop.resumed(self._factory.new_builder(), task.requirements, task.dtype, checkpoint, loads)
        self._trainer = OptimizerTrainer(loop, task, calls_state_dict=loads, steps_done=start.done)
        return ""

    def finish(self) -> None:
        with errors_in_one_line():
            self._trainer.finish()
        self._recorder.finish()
        if self._trainer.history.state_dicts:
            self._files(self._folder).write("state", self._trainer.history)

    # Comparisons of the state. An argument is the folder of another run's record.

    def lost_at_load(self) -> LostState:
        """Right after `load`: the attributes that are not what they were at the save."""
        return inventory.summarise(self._trainer.loop.attributes(), self._saved_attributes)

    def compare_resumed(self, uninterrupted: Path) -> ResumedState:
        found, expected = self._trainer.history, self._history(uninterrupted)
        first_step = min(found.state_dicts)
        return ResumedState(
            _first_difference(found.state_dicts, expected.state_dicts),
            inventory.summarise(found.state_dicts[first_step], expected.state_dicts[first_step]),
            inventory.summarise(found.final_attributes, expected.final_attributes),
        )

    def compare_with_both(self, resumed: Path, uninterrupted: Path) -> tuple[str, str]:
        """This is a second uninterrupted run. Finds where the resumed one has the state of neither.

        Returns the first such place where the two uninterrupted runs agree, and the first where they do not.
        """
        first, second = self._history(uninterrupted).state_dicts, self._trainer.history.state_dicts
        where_they_agree = where_they_disagree = ""
        for step, found in self._history(resumed).state_dicts.items():
            unlike_second = dict(inventory.differences(found, second[step]))
            between_them = dict(inventory.differences(second[step], first[step]))
            for path, how in inventory.differences(found, first[step]):
                if path in second[step] and path not in unlike_second:
                    continue
                if path in between_them:
                    where_they_disagree = where_they_disagree or f"at step {step}: {path}: {between_them[path]}"
                else:
                    where_they_agree = where_they_agree or f"at step {step}: {path}: {how}"
        return where_they_agree, where_they_disagree

    def differing_state(self, uninterrupted: Path) -> str:
        """The attributes that differ after the last step, but for counts."""
        attributes = self._history(uninterrupted).final_attributes
        expected = {path: value for path, value in attributes.items() if not inventory.is_count(value)}
        return ", ".join(inventory.summarise(self._trainer.history.final_attributes, expected))

    def _history(self, folder: Path) -> StateHistory:
        return self._files(folder).read("state")

    def _files(self, folder: Path) -> Record:
        return Record(folder, self._rank)


def _first_difference(found: dict[int, Inventory], expected: dict[int, Inventory]) -> str:
    for step, state in found.items():
        for path, how in inventory.differences(state, expected[step]):
            return f"at step {step}: {path}: {how}"
    return ""
