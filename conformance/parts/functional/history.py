"""The weights that `torch.optim` has after each step, and how far round-off may take an implementation from them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from conformance.clauses.subject import Subject, masked, trusted
from conformance.compare import tolerance
from conformance.compare.closeness import Closeness, widen

from .cases import SPARSE, Trajectory
from .gradients import Gradients, gradients_by_step

_NOISY_COPIES = 8
_KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


class ExpectedHistory:
    """Holds a case's initial weights and its gradients, and trains `torch.optim` on them when asked to compare."""

    def __init__(self, subject: Subject, case: Trajectory) -> None:
        self.subject = subject
        self.case = case
        self._plan = case.step_plan()
        self._algorithm = getattr(torch.optim, case.algorithm)
        self._options = {key: value for key, value in case.keywords().items() if key not in _KERNEL_OPTIONS}
        self.initial_weights = []
        for index, weight in enumerate(case.weights):
            values = subject.random(weight.shape, getattr(torch, weight.dtype), case.seed, index)
            if weight.from_zero:
                values = values * 0
            self.initial_weights.append(values)
        self.gradients = gradients_by_step(subject, case, self._plan.absent)

    def compare(self, weights_by_step: list[list[Tensor]]) -> None:
        """Raises `Mismatch` if the implementation's weights after some step are outside the tolerance."""
        with trusted():
            params = [initial.clone() for initial in self.initial_weights]
            unmasked = self._train(self._options, params, self.gradients)
        # Without decay no update depends on the weight. So the -inf is added last, where it widens no tolerance.
        expected = list(unmasked)
        for index, weight in enumerate(self.case.weights):
            if weight.masked:
                history = unmasked[index]
                expected[index] = history + masked(history.new_zeros(history.shape[1:]))
        actual = _by_parameter(weights_by_step)
        if self._within_least_tolerance(actual, expected, unmasked):
            return  # this saves training the noisy copies

        with trusted():
            defaults = self._algorithm([torch.zeros(1)], **self._options).defaults
            noisy = self._train_noisy_copies(defaults)
        closeness = Closeness()
        for index, initial in enumerate(self.initial_weights):
            allowed = tolerance.rule(unmasked[index], noisy[index], initial, defaults["lr"])
            closeness.add_steps(f"params[{index}]", actual[index], expected[index], allowed)
        closeness.conclude()

    def _within_least_tolerance(self, actual: list[Tensor], expected: list[Tensor], unmasked: list[Tensor]) -> bool:
        for index, initial in enumerate(self.initial_weights):
            least = tolerance.rule_floor(unmasked[index], initial)
            close = (actual[index] - expected[index]).abs() <= least
            if not (close | (actual[index] == expected[index])).all():
                return False
        return True

    def _train_noisy_copies(self, defaults: dict[str, Any]) -> list[Tensor]:
        """Train copies in float64, adding one random rounding error to every value at every step.

        How far the copies drift shows what round-off does to each element, including where the algorithm amplifies it.
        """
        precisions = [torch.finfo(initial.dtype) for initial in self.initial_weights]
        generator = torch.Generator(self.subject.device).manual_seed(self.case.seed)

        def add_noise(index: int, tensor: Tensor) -> None:
            _add_rounding_error(tensor, precisions[index], generator)

        coarsest_eps = max(precision.eps for precision in precisions)
        options = self._options | _rounded_decay_rates(defaults, min(torch.finfo().eps, coarsest_eps))
        # The copies are dense. Where a sparse gradient has no entry, 0/0 in them would allow anything.
        if options.get("eps") == 0 and any(weight.gradients in SPARSE for weight in self.case.weights):
            options["eps"] = torch.finfo(torch.float64).smallest_normal
        params = [_float64_copies(initial) for initial in self.initial_weights]
        return self._train(options, params, self._copied_gradients(), add_noise)

    def _copied_gradients(self) -> Iterator[Gradients]:
        for gradients in self.gradients:
            copies = list(gradients)
            for index, gradient in enumerate(gradients):
                if gradient is not None:
                    copies[index] = _float64_copies(gradient.to_dense())
            yield copies

    def _train(
        self,
        options: dict[str, Any],
        params: list[Tensor],
        gradients_of_steps: Iterable[Gradients],
        add_noise: Callable[[int, Tensor], None] | None = None,
    ) -> list[Tensor]:
        optimizer = self._algorithm(params, **options, foreach=False)
        # The step's wrappers take a quarter of its time, and run any global hook that the implementation has set.
        take_step = inspect.unwrap(self._algorithm.step)
        weights_by_step = []
        for step, gradients in enumerate(gradients_of_steps):
            optimizer.param_groups[0]["lr"] *= 0.5 ** self._plan.lr_halved_before.count(step)
            for index, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
                for _ in range(self._plan.weights_halved_before.count(step)):
                    param.mul_(0.5)
                if gradient is None:
                    param.grad = None
                    continue
                param.grad = gradient.clone()
                if add_noise:
                    add_noise(index, param)
                    add_noise(index, param.grad)
                    for key, value in optimizer.state.get(param, {}).items():
                        if key != "step":
                            add_noise(index, value)
            take_step(optimizer)
            weights_by_step.append([param.clone() for param in params])
        return _by_parameter(weights_by_step)


def _by_parameter(weights_by_step: list[list[Tensor]]) -> list[Tensor]:
    """One tensor for each parameter, with the steps along its first dimension."""
    return [widen(torch.stack(values)) for values in zip(*weights_by_step, strict=True)]


def _float64_copies(tensor: Tensor) -> Tensor:
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide.expand(_NOISY_COPIES, *tensor.shape).clone(memory_format=torch.contiguous_format)


def _add_rounding_error(tensor: Tensor, precision: torch.finfo, generator: torch.Generator) -> None:
    """It never changes a sign, which would send Rprop down another branch."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    # The relative error is eps, and grows to at most a half among the subnormal numbers.
    relative = (precision.smallest_normal / tensor.abs()).clamp_(1, 0.5 / precision.eps).mul_(precision.eps)
    noise = torch.empty_like(tensor).uniform_(-1, 1, generator=generator)
    tensor.addcmul_(tensor, relative.mul_(noise))


def _rounded_decay_rates(defaults: dict[str, Any], eps: float) -> dict[str, Any]:
    """As in a kernel that holds them in float32, where 1 - 0.999 loses three digits."""

    def rounded(rate: float) -> float:
        if rate < 1:
            return rate * (1 - eps / 2)
        return rate

    rates: dict[str, Any] = {}
    for key in ("alpha", "rho"):
        if key in defaults:
            rates[key] = rounded(defaults[key])
    if "betas" in defaults:
        rates["betas"] = tuple(map(rounded, defaults["betas"]))
    return rates
