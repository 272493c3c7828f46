"""Sees whether each of an optimizer's two groups moves as it would alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from conformance.compare import inventory, tolerance
from conformance.compare.distances import distance
from conformance.compare.inventory import Inventory
from conformance.record.generators import seed_everything

from .loop import OptimizerLoop
from .task import Coupling, OptimizerTask

_LAYERS = ("hidden", "head")  # a group each
_BOTH = (0, 1)


class _GroupLoop(OptimizerLoop):
    """Gives the optimizer only some of the groups. With `weights`, the optimizer draws other random numbers."""

    def __init__(
        self, build: Callable[..., Any], task: OptimizerTask, given: Sequence[int], weights: Any = None
    ) -> None:
        self._given = given
        self._has_other_seed = weights is not None
        super().__init__(build, task.requirements, task.dtype, weights)

    def groups(self) -> list[Any]:
        return [group for index, group in enumerate(super().groups()) if index in self._given]

    def clear(self, number: int) -> None:
        super().clear(number)
        for index, layer in enumerate(self.model.children()):
            if index not in self._given:
                layer.zero_grad()

    def update(self, number: int) -> None:
        seed_everything("update", number, self._has_other_seed)
        super().update(number)

    def options(self, group: int) -> Inventory:
        """Of one of the optimizer's groups."""
        options = {key: value for key, value in self.optimizer.param_groups[group].items() if key != "params"}
        return inventory.take("", options, self.model)

    def keeps_groups(self) -> bool:
        """Whether the optimizer has one group for each layer, as it was given."""
        layers = [set(map(id, layer.parameters())) for layer in self.model.children()]
        groups = [set(map(id, group["params"])) for group in getattr(self.optimizer, "param_groups", ())]
        return groups == layers


class GroupCheck:
    """Trains both groups together, and then each again.

    In the second run the other layer's weights are copied from the first before each step, so that the group gets the
    same gradients. All ranks make the same runs. `new_builder()` gives a function that builds the optimizer.
    """

    def __init__(self, new_builder: Callable[[], Callable[..., Any]], task: OptimizerTask) -> None:
        self._new_builder, self._task = new_builder, task

    def coupling(self) -> Coupling:
        loop = self._loop(_BOTH)
        if not loop.keeps_groups():
            return Coupling(untested="it does not keep the two groups that it is given")
        self._options = [loop.options(0), loop.options(1)]
        self._start = {name: weight.clone() for name, weight in loop.model.state_dict().items()}
        self._together = self._train(loop)
        self._has_generator = inventory.has_generator(loop.attributes())
        for group in _BOTH:
            dependence = self._dependence(group)
            if not dependence:
                continue
            if self._difference(self._train(self._loop(_BOTH))):
                return Coupling(untested="two runs in one process disagree")
            return Coupling(found=f"group {group} {dependence}")
        return Coupling()

    def _dependence(self, group: int) -> str:
        """How the group depends on the other one. Empty if it does not."""
        difference = self._difference_alone(group)
        if difference == "":
            return ""
        if difference is not None and not self._draws_random_numbers():
            return f"moves differently than it would alone {difference}"
        # Alone, it would get other random numbers, or other options. So the other group stays, and is changed.
        loop = self._loop(_BOTH)
        for param in loop.model.get_submodule(_LAYERS[1 - group]).parameters():
            param.register_hook(lambda gradient: gradient * 2)
        schedules = [0, 1]
        schedules[1 - group] += 2
        difference = self._difference(self._train(loop, schedules, group), group)
        if not difference:
            return ""
        return f"moves differently when the other has another rate and gradient {difference}"

    def _difference_alone(self, group: int) -> str | None:
        """None if the factory cannot do without the other group, or gives this one other options then."""
        try:
            loop = self._loop((group,))
            other_options = dict(inventory.differences(loop.options(0), self._options[group]))
            if self._first_of_any_rank(", ".join(other_options)):
                return None
            history = self._train(loop, [group], group)
        except Exception:
            return None
        return self._difference(history, group)

    def _draws_random_numbers(self) -> bool:
        if self._has_generator:
            return True
        with_other_seed = self._train(self._loop(_BOTH, self._start))
        return bool(self._difference(with_other_seed))

    def _loop(self, given: Sequence[int], weights: Any = None) -> _GroupLoop:
        return _GroupLoop(self._new_builder(), self._task, given, weights)

    def _train(self, loop: _GroupLoop, schedules: Sequence[int] = (), group: int | None = None) -> list[Inventory]:
        """Returns the weights at the start and after each step. With `group`, the other layer's are copied in."""
        loop.start_scheduler(schedules)
        loop.set_mode("train")
        history = [loop.weights()]
        for step in range(1, self._task.steps + 1):
            if group is not None:
                self._copy_weights(loop, step, group)
            loop.step(step)
            history.append(loop.weights())
        return history

    @torch.no_grad()
    def _copy_weights(self, loop: _GroupLoop, step: int, group: int) -> None:
        """From the run of both groups, before a step: all of them before the first, and later the other group's."""
        for name, param in loop.model.named_parameters():
            if step == 1 or not _is_in_group(name, group):
                param.copy_(self._together[step - 1][f"the weight {name}"])

    def _difference(self, history: list[Inventory], group: int | None = None) -> str:
        """The first from the run of both groups that is beyond round-off, on any rank. Empty if there is none."""
        return self._first_of_any_rank(self._own_difference(history, group))

    def _own_difference(self, history: list[Inventory], group: int | None) -> str:
        start = self._together[0]
        for step in range(1, len(history)):
            found, expected = history[step], self._together[step]
            for name, how in inventory.differences(found, expected):
                if group is not None and not _is_in_group(name, group):
                    continue
                if distance(found[name], expected[name]).norm > tolerance.regrouped(expected[name], start[name]):
                    return f"at step {step}: {name}: {how}"
        return ""

    def _first_of_any_rank(self, text: str) -> str:
        """Collective. The first rank's text that is not empty, so that all ranks go on alike."""
        texts = [text] * (self._task.settings.world_size or 1)
        if len(texts) > 1:
            dist.all_gather_object(texts, text)
        return next(filter(None, texts), "")


def _is_in_group(name: str, group: int) -> bool:
    return f"{_LAYERS[group]}." in name
