"""Plain PyTorch in one process, on the whole batch, in float32. It shares no code with the reference trainer."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor, nn

from conformance.clauses.subject import Subject, trusted
from conformance.training.baseline import Baseline, Course, Weights
from conformance.training.loop import Loop
from conformance.training.noise import Noise

from . import batches, models, recipes
from .cases import Job, Overflow
from .script import Moment


class _Plain(Loop):
    def __init__(self, subject: Subject, case: Job, data: dict[int, batches.Batch]) -> None:
        model = models.build(case).to(subject.device)
        recipe = recipes.recipe(case, model, subject.device)
        groups = recipe.groups or [{"params": [name for name, _ in model.named_parameters()]}]
        by_tensor = [{**group, "params": list(map(model.get_parameter, group["params"]))} for group in groups]
        optimizer = recipe.optimizer(by_tensor, **recipe.options)
        scheduler = recipe.scheduler(optimizer) if recipe.scheduler else None
        super().__init__(model, lambda number: recipes.loss(model, data[number]), optimizer, scheduler)
        self.limit, self.norms = recipe.max_grad_norm, list[float]()

    def stepped(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]

    def update(self, number: int) -> None:
        if self.limit is not None:
            gradients = [parameter.grad for parameter in self.stepped() if parameter.grad is not None]
            self.norms.append(nn.utils.get_total_norm(gradients).item())
            for gradient in gradients:
                gradient.mul_(min(1.0, self.limit / (self.norms[-1] + 1e-6)))
        super().update(number)

    def weights(self) -> Weights:
        return {
            name: p.detach().to("cpu", copy=True) for name, p in self.model.named_parameters(remove_duplicate=False)
        }


class Judge:
    """Takes the steps of `moments`, of which it skips those that overflow.

    `resting` names, for each step, the weights that it does not touch. `norms` are those of the gradients, if it clips.
    """

    def __init__(self, subject: Subject, case: Job, moments: Sequence[Moment]) -> None:
        self._subject, self._case, self._moments = subject, case, moments
        self.resting: dict[int, set[str]] = {}
        self.norms: list[float] = []
        with trusted():
            wholes = {moment.number: batches.whole(case, moment) for moment in moments}
            self._data = {at: {k: v.to(subject.device) for k, v in batch.items()} for at, batch in wholes.items()}
        self.baseline = Baseline(self._course(), self._course)

    @cached_property
    def aliases(self) -> list[list[str]]:
        """The names of each parameter."""
        found: dict[Tensor, list[str]] = {}
        for name, parameter in models.build(self._case).named_parameters(remove_duplicate=False):
            found.setdefault(parameter, []).append(name)
        return list(found.values())

    def _course(self, seed: int | None = None) -> Course:
        noise = None if seed is None else Noise(seed, getattr(torch, self._case.precision))
        with trusted():
            loop = _Plain(self._subject, self._case, self._data)
            course = {0: loop.weights()}
            for moment in self._moments:
                skipped = isinstance(moment.op, Overflow)
                if skipped:
                    loop.forward(moment.number)  # buffers are updated before anyone can see the overflow
                else:
                    with noise.step() if noise else nullcontext():
                        loop.step(moment.number)
                course[moment.number] = loop.weights()
                stepped = set() if skipped else set(loop.stepped())
                named = loop.model.named_parameters(remove_duplicate=False)
                self.resting[moment.number] = {name for name, parameter in named if parameter not in stepped}
        self.norms = self.norms or loop.norms
        return course
