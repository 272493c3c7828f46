"""Plain PyTorch in one process, on the whole batch, in float32. It shares no code with the reference trainer."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property

from torch import Tensor, nn

from conformance.clauses.subject import Subject, trusted
from conformance.record.noise import RoundingNoise
from conformance.record.records import Precision
from conformance.training.loop import Loop

from . import batches, models, recipes
from .baseline import Baseline
from .cases import Job, Overflow
from .record import WeightHistory, Weights
from .timeline import PlannedStep


class _PlainLoop(Loop):
    def __init__(
        self, subject: Subject, case: Job, batch_by_step: dict[int, batches.Batch], noise: RoundingNoise | None
    ) -> None:
        model = models.build(case).to(subject.device)
        recipe = recipes.recipe(case, model, subject.device)
        all_names = [name for name, _ in model.named_parameters()]
        groups = []
        for group in recipe.groups or [{"params": all_names}]:
            groups.append({**group, "params": [model.get_parameter(name) for name in group["params"]]})
        optimizer = recipe.optimizer(groups, **recipe.options)
        scheduler = recipe.scheduler(optimizer) if recipe.scheduler else None
        super().__init__(model, lambda number: recipes.loss(model, batch_by_step[number]), optimizer, scheduler)
        self._max_grad_norm = recipe.max_grad_norm
        self._noise = noise
        self.gradient_norms: list[float] = []

    def step(self, number: int) -> None:
        with ExitStack() as hooks:
            if self._noise is not None:
                trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
                self._noise.on_weights(trainable)
                for parameter in trainable:
                    hooks.enter_context(parameter.register_hook(self._noise.on_unseen_gradient))
            super().step(number)

    def parameters_with_gradient(self) -> list[Tensor]:
        """Of those that the optimizer holds."""
        parameters = []
        for group in self.optimizer.param_groups:
            parameters += [parameter for parameter in group["params"] if parameter.grad is not None]
        return parameters

    def update(self, number: int) -> None:
        if self._max_grad_norm is not None:
            gradients = [one.grad for one in self.parameters_with_gradient() if one.grad is not None]
            norm = nn.utils.get_total_norm(gradients).item()
            self.gradient_norms.append(norm)
            for gradient in gradients:
                gradient.mul_(min(1.0, self._max_grad_norm / (norm + 1e-6)))
        super().update(number)

    def weights(self) -> Weights:
        named = self.model.named_parameters(remove_duplicate=False)
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in named}


class PlainRun:
    """Takes the `steps`, and skips the update of those that overflow.

    Attributes:
        baseline: The weights after each step, and their round-off.
        untouched: For each step, the names of the weights that it does not update.
        gradient_norms: Before clipping. It is empty if the case does not clip.
    """

    def __init__(self, subject: Subject, case: Job, steps: Sequence[PlannedStep]) -> None:
        self._subject, self._case, self._steps = subject, case, steps
        self.untouched: dict[int, set[str]] = {}
        self.gradient_norms: list[float] = []
        self._batch_by_step = {}
        with trusted():
            for step in steps:
                batch = batches.whole(case, step)
                self._batch_by_step[step.number] = {key: value.to(subject.device) for key, value in batch.items()}
        self.baseline = Baseline(self._train(), self._train)

    @cached_property
    def aliases(self) -> list[list[str]]:
        """The names of each parameter. A tied one has several."""
        return models.aliases(models.build(self._case))

    def _train(self, noise_seed: int | None = None) -> WeightHistory:
        noise = None
        if noise_seed is not None:
            noise = RoundingNoise(noise_seed, Precision(gradient=self._case.precision))
        with trusted():
            loop = _PlainLoop(self._subject, self._case, self._batch_by_step, noise)
            history = {0: loop.weights()}
            for step in self._steps:
                updated: set[Tensor] = set()
                if isinstance(step.op, Overflow):
                    loop.forward(step.number)  # buffers are updated before anyone can see the overflow
                else:
                    loop.step(step.number)
                    updated = set(loop.parameters_with_gradient())
                history[step.number] = loop.weights()
                named = loop.model.named_parameters(remove_duplicate=False)
                self.untouched[step.number] = {name for name, parameter in named if parameter not in updated}
        if noise is None:
            self.gradient_norms = loop.gradient_norms
        return history
