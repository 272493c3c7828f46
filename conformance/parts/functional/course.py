"""What `torch.optim` makes of a trajectory, and how far round-off may take a correct implementation from it."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from conformance.clauses.subject import Subject, masked, trusted
from conformance.compare import tolerance
from conformance.compare.closeness import Closeness, widen

from .cases import SPARSE, Trajectory, Weight
from .operations import Edit, HalveRate, Steps

Gradients = list[Tensor | None]

_COPIES = 8
_KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


class Course:
    """A case's start, and its gradients by step."""

    def __init__(self, subject: Subject, case: Trajectory) -> None:
        self.subject, self.case = subject, case
        self._absent: list[set[int]] = []
        self._edits: list[int] = []  # the number of steps before each
        self._halvings: list[int] = []
        for op in case.ops:
            self._absent += [op.absent(case)] * op.times if isinstance(op, Steps) else []
            self._edits += [len(self._absent)] * isinstance(op, Edit)
            self._halvings += [len(self._absent)] * isinstance(op, HalveRate)
        self._algorithm = getattr(torch.optim, case.algorithm)
        self._options = {key: value for key, value in case.keywords().items() if key not in _KERNEL_OPTIONS}
        self.start = [
            subject.random(weight.shape, getattr(torch, weight.dtype), case.seed, index) * (not weight.from_zero)
            for index, weight in enumerate(case.weights)
        ]
        columns = [self._gradients(index, weight) for index, weight in enumerate(case.weights)]
        self.gradients: list[Gradients] = [list(row) for row in zip(*columns, strict=True)]

    def compare(self, found: list[list[Tensor]]) -> None:
        """`found` are the implementation's weights after each step."""
        with trusted():
            unmasked = self._course(self._options, [start.clone() for start in self.start], self.gradients)
        # Without decay no update depends on the weight. So a mask is added last, and widens no tolerance.
        expected = [
            exact + masked(exact.new_zeros(exact.shape[1:])) if weight.masked else exact
            for exact, weight in zip(unmasked, self.case.weights, strict=True)
        ]
        actual = _stacked(found)
        floors = [tolerance.rule_floor(*pair) for pair in zip(unmasked, self.start, strict=True)]
        if all(
            (((one - other).abs() <= floor) | (one == other)).all()
            for one, other, floor in zip(actual, expected, floors, strict=True)
        ):
            return  # no need to find out how much more would be allowed
        with trusted():
            defaults = self._algorithm([torch.zeros(1)], **self._options).defaults
            noisy = self._noisy_courses(defaults)
        closeness = Closeness()
        for index, exact in enumerate(unmasked):
            allowed = tolerance.rule(exact, noisy[index], self.start[index], defaults["lr"])
            closeness.add_steps(f"params[{index}]", actual[index], expected[index], allowed)
        closeness.conclude()

    def _gradients(self, index: int, weight: Weight) -> Gradients:
        steps, dtype, kind = len(self._absent), self.start[index].dtype, weight.gradients
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = self.subject.random((steps, *weight.shape), wide, self.case.seed, index, "gradients")
        time = torch.arange(steps, device=values.device).view(steps, *[1] * len(weight.shape))
        if kind in ("steady", "alternating"):
            values = values[:1] * (0.5 + values.abs()) * (1 if kind == "steady" else 1 - 2 * (time % 2))
        elif kind == "fading":
            values = values / (1 + time) ** 2
        elif kind in ("gaps", "zeros"):
            values = values * (values.abs() > (0.7 if kind == "gaps" else math.inf))
        elif kind == "late":
            values = values * (time >= steps - 2)
        elif kind in ("nan", "inf") and values.numel():
            values[steps // 2].view(-1)[0] = float(kind)
        rows = [_laid_out(row, weight) for row in (values * self.case.scale).to(dtype)]
        if kind in SPARSE:
            sparse = range(0, steps, 1 + (kind == "sometimes"))
            rows = [_sparse(row, at, kind) if at in sparse else row for at, row in enumerate(rows)]
        return [None if index in absent else row for absent, row in zip(self._absent, rows, strict=True)]

    def _noisy_courses(self, defaults: dict[str, Any]) -> list[Tensor]:
        """Copies of the course in float64, whose gradients, weights and state suffer one rounding at every step.

        How far the copies drift shows what round-off does to each element, including where the rule amplifies it.
        """
        precisions = [torch.finfo(start.dtype) for start in self.start]
        generator = torch.Generator(self.subject.device).manual_seed(self.case.seed)

        def disturb(index: int, tensor: Tensor) -> None:
            _round_at_random(tensor, precisions[index], generator)

        gradients = ([None if g is None else _copies(g.to_dense()) for g in row] for row in self.gradients)
        nudged = _nudged(defaults, min(torch.finfo().eps, max(precision.eps for precision in precisions)))
        # The copies are dense. Where a sparse gradient has no entry, 0/0 in them would allow anything.
        if self._options.get("eps") == 0 and any(weight.gradients in SPARSE for weight in self.case.weights):
            nudged["eps"] = torch.finfo(torch.float64).smallest_normal
        return self._course(self._options | nudged, [_copies(start) for start in self.start], gradients, disturb)

    def _course(
        self,
        options: dict[str, Any],
        params: list[Tensor],
        gradients: Iterable[Gradients],
        disturb: Callable[[int, Tensor], None] | None = None,
    ) -> list[Tensor]:
        optimizer = self._algorithm(params, **options, foreach=False)
        # The step's wrappers take a quarter of its time, and run any global hook that the implementation has set.
        take_step, course = inspect.unwrap(self._algorithm.step), []
        for step, row in enumerate(gradients):
            optimizer.param_groups[0]["lr"] *= 0.5 ** self._halvings.count(step)
            for index, (param, gradient) in enumerate(zip(params, row, strict=True)):
                for _ in range(self._edits.count(step)):
                    param.mul_(0.5)
                param.grad = None if gradient is None else gradient.clone()
                if param.grad is not None and disturb:
                    state = (value for key, value in optimizer.state.get(param, {}).items() if key != "step")
                    for tensor in (param, param.grad, *state):
                        disturb(index, tensor)
            take_step(optimizer)
            course.append([param.clone() for param in params])
        return _stacked(course)


def _stacked(course: list[list[Tensor]]) -> list[Tensor]:
    """For each parameter, its values by step."""
    return [widen(torch.stack(column)) for column in zip(*course, strict=True)]


def _copies(tensor: Tensor) -> Tensor:
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide.expand(_COPIES, *tensor.shape).clone(memory_format=torch.contiguous_format)


def _round_at_random(tensor: Tensor, precision: torch.finfo, generator: torch.Generator) -> None:
    """Never across zero, which would flip the branches of Rprop."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    size = (precision.smallest_normal / real.abs()).clamp_(1, 0.5 / precision.eps).mul_(precision.eps)
    real.addcmul_(real, size.mul_(torch.empty_like(real).uniform_(-1, 1, generator=generator)))


def _nudged(defaults: dict[str, Any], eps: float) -> dict[str, Any]:
    """The decay rates, rounded as by a kernel that holds them in float32: 1 - 0.999 then loses three digits."""

    def nudge(rate: float) -> float:
        return rate * (1 - eps / 2) if rate < 1 else rate

    rates = {key: nudge(defaults[key]) for key in ("alpha", "rho") if key in defaults}
    return rates | ({"betas": tuple(map(nudge, defaults["betas"]))} if "betas" in defaults else {})


def _laid_out(values: Tensor, weight: Weight) -> Tensor:
    return values.mT.contiguous().mT if weight.transposed and values.dim() > 1 else values


def as_passed(gradient: Tensor | None, weight: Weight) -> Tensor | None:
    """A copy with the same values. `autograd.grad` returns views, whose memory is not laid out as the weight's."""
    if gradient is None or gradient.is_sparse or not weight.view:
        return None if gradient is None else gradient.clone()
    if weight.view == "graph":
        return gradient.clone().requires_grad_() * 1
    if weight.view == "strided":
        return torch.stack([-gradient, gradient], dim=-1)[..., 1]
    if weight.view == "transposed" and gradient.dim() > 1:
        return gradient.contiguous().clone() if weight.transposed else gradient.mT.contiguous().mT.clone()
    return gradient.conj().clone().conj() if weight.view == "conjugate" else gradient.clone()


def _sparse(dense: Tensor, step: int, kind: str) -> Tensor:
    """Every other row, as an embedding's gradient is: not coalesced, and maybe with each row in two unequal parts."""
    if kind == "elements":  # as of `gather` with `sparse_grad`
        places = torch.arange(dense.numel(), device=dense.device).view(dense.shape)
        return (dense * (places % 2 == step % 2)).to_sparse()
    rows = torch.arange(step % 2, len(dense), 2, device=dense.device).flip(0)
    values = dense[rows]
    if kind == "repeated":
        rows, values = torch.cat([rows, rows]), torch.cat([values * 0.25, values * 0.75])
    return torch.sparse_coo_tensor(rows[None], values, dense.shape, check_invariants=True)
