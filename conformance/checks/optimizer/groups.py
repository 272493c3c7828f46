"""Sees whether each of an optimizer's two groups moves as it would alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from conformance.compare import inventory, tolerance
from conformance.compare.inventory import Inventory
from conformance.record.generators import seed_everything

from .job import Coupling, Job
from .loop import OptimizerLoop

Course = list[Inventory]  # the weights at the start, and after each step
_LAYERS = ("hidden", "head")  # a group each


class _GroupLoop(OptimizerLoop):
    """Gives the optimizer only some of the groups. Given `weights`, the optimizer draws other random numbers."""

    def __init__(self, build: Callable[..., Any], job: Job, given: Sequence[int], weights: Any = None) -> None:
        self._given, self._reseeded = given, weights is not None
        super().__init__(build, job.concessions, job.dtype, weights)

    def groups(self) -> list[Any]:
        return [group for index, group in enumerate(super().groups()) if index in self._given]

    def clear(self, number: int) -> None:
        super().clear(number)
        for index, layer in enumerate(self.model.children()):
            if index not in self._given:
                layer.zero_grad()

    def update(self, number: int) -> None:
        seed_everything("update", number, self._reseeded)
        super().update(number)

    def options(self, group: int) -> Inventory:
        """Of one of the optimizer's groups."""
        chosen = {key: value for key, value in self.optimizer.param_groups[group].items() if key != "params"}
        return inventory.take("", chosen, self.model)


class GroupCheck:
    """A group is run again while the other layer is made to follow the run of both, so that it gets the same gradients.

    All ranks must make the same runs. `anywhere(text)` gives the first rank's that is not empty.
    """

    def __init__(self, builder: Callable[[], Callable[..., Any]], job: Job, anywhere: Callable[[str], str]) -> None:
        self._builder, self._job, self._anywhere = builder, job, anywhere

    def coupling(self) -> Coupling:
        loop = self._loop((0, 1))
        layers = [set(map(id, layer.parameters())) for layer in loop.model.children()]
        if [set(map(id, group["params"])) for group in getattr(loop.optimizer, "param_groups", ())] != layers:
            return Coupling(untested="it does not keep the two groups that it is given")
        self._options = [loop.options(0), loop.options(1)]
        self._start = {name: weight.clone() for name, weight in loop.model.state_dict().items()}
        self._together = self._train(loop)
        self._has_generator = inventory.has_generator(loop.live_state())
        for group in (0, 1):
            if found := self._depends(group):
                if self._differs(self._train(self._loop((0, 1)))):
                    return Coupling(untested="two runs in one process disagree")
                return Coupling(found=f"group {group} {found}")
        return Coupling()

    def _depends(self, group: int) -> str:
        difference = self._alone(group)
        if difference == "":
            return ""
        if difference and not self._draws():
            return f"moves otherwise than it would alone {difference}"
        # Alone, it would get other random numbers, or other options. So the other group stays, and is changed.
        loop = self._loop((0, 1))
        for param in loop.model.get_submodule(_LAYERS[1 - group]).parameters():
            param.register_hook(lambda gradient: gradient * 2)
        difference = self._differs(self._train(loop, [0, 3] if group == 0 else [2, 1], group), group)
        return difference and f"moves otherwise when the other has another rate and gradient {difference}"

    def _alone(self, group: int) -> str | None:
        """None if the factory cannot do without the other group, or sets this one up differently then."""
        try:
            loop = self._loop((group,))
            if self._anywhere(
                next((path for path, _ in inventory.differences(loop.options(0), self._options[group])), "")
            ):
                return None
            course = self._train(loop, [group], group)
        except Exception:
            return None
        return self._differs(course, group)

    def _draws(self) -> bool:
        return self._has_generator or bool(self._differs(self._train(self._loop((0, 1), self._start))))

    def _loop(self, given: Sequence[int], weights: Any = None) -> _GroupLoop:
        return _GroupLoop(self._builder(), self._job, given, weights)

    def _train(self, loop: _GroupLoop, schedules: Sequence[int] = (), free: int | None = None) -> Course:
        """With `free`, only that group's layer goes its own way."""
        loop.start_scheduler(schedules)
        loop.switch("train")
        course = [loop.weights()]
        for step in range(1, self._job.steps + 1):
            for name, param in () if free is None else loop.model.named_parameters():
                if step == 1 or not _belongs(name, free):
                    with torch.no_grad():
                        param.copy_(self._together[step - 1][f"the weight {name}"])
            loop.step(step)
            course.append(loop.weights())
        return course

    def _differs(self, course: Course, group: int | None = None) -> str:
        differences = (
            f"at step {step}: {path}: {how}"
            for step, expected in list(enumerate(self._together))[1:]
            for path, how in inventory.differences(course[step], expected)
            if _belongs(path, group)
            if tolerance.distance(course[step][path], expected[path])[1]
            > tolerance.regrouped(expected[path], self._together[0][path])
        )
        return self._anywhere(next(differences, ""))


def _belongs(name: str, group: int | None) -> bool:
    return group is None or f"{_LAYERS[group]}." in name
