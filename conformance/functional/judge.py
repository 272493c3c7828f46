"""What `torch.optim` makes of a trajectory, and how far round-off may take a correct implementation from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import expect
from ..errors import Inapplicable
from ..subject import Subject, trusted
from .cases import Trajectory, Weight

Gradients = list[Tensor | None]

_COPIES = 8
_MULTIPLE = 6  # of the round-off that the trusted side shows
_FLOOR_ULPS = 4
_KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


class Judge:
    """Holds a case's start and gradients. `follow` drives an implementation along them and compares every step."""

    def __init__(self, subject: Subject, case: Trajectory) -> None:
        if not case.weights:
            raise Inapplicable("the case has no parameters")
        self.subject, self.case = subject, case
        self.start = [
            subject.random(weight.shape, getattr(torch, weight.dtype), case.seed, index)
            for index, weight in enumerate(case.weights)
        ]
        columns = [self._gradients(index, weight) for index, weight in enumerate(case.weights)]
        self.gradients: list[Gradients] = [list(row) for row in zip(*columns, strict=True)]

    def parameters(self) -> list[Tensor]:
        values = [_laid_out(start, weight) for start, weight in zip(self.start, self.case.weights, strict=True)]
        return [
            v if weight.plain_tensor else nn.Parameter(v) for v, weight in zip(values, self.case.weights, strict=True)
        ]

    def follow(self, params: Sequence[Tensor], step: Callable[[int, Gradients], object]) -> None:
        with trusted():
            expected, tolerances = self._expected()
        course = []
        for number, gradients in enumerate(self.gradients, 1):
            step(number, expect.snapshot(gradients))
            course.append([param.detach().clone() for param in params])
        closeness = expect.Closeness()
        for index, actual in enumerate(_stacked(course)):
            expect.same(f"the dtype of parameter {index}", params[index].dtype, self.start[index].dtype)
            closeness.add_course(f"parameter {index}", actual, expected[index], tolerances[index])
        closeness.conclude()

    def _gradients(self, index: int, weight: Weight) -> Gradients:
        steps, dtype, kind = self.case.steps, self.start[index].dtype, weight.gradients
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = self.subject.random((steps, *weight.shape), wide, self.case.seed, index, "gradients")
        time = torch.arange(steps, device=values.device).view(steps, *[1] * len(weight.shape))
        if kind in ("steady", "alternating"):
            values = values[:1] * (0.5 + values.abs()) * (1 if kind == "steady" else 1 - 2 * (time % 2))
        elif kind == "fading":
            values = values / (1 + time) ** 2
        elif kind in ("gaps", "zeros"):
            values = values * (values.abs() > (0.7 if kind == "gaps" else math.inf))
        elif kind == "nan" and values.numel():
            values[steps // 2].view(-1)[0] = math.nan
        rows = [_laid_out(row, weight) for row in (values * self.case.scale).to(dtype)]
        if kind in ("sparse", "repeated"):
            rows = [_sparse(row, number, kind == "repeated") for number, row in enumerate(rows)]
        return [None if number in weight.absent else row for number, row in enumerate(rows, 1)]

    def _expected(self) -> tuple[list[Tensor], list[Tensor]]:
        """The course in the case's own dtypes, and tolerances from noisy copies of it in float64.

        Each copy has its gradients, weights and state disturbed by one rounding at every step. How far the copies
        drift shows what round-off does to each element, including where the rule amplifies it.
        """
        options = {key: value for key, value in self.case.keywords().items() if key not in _KERNEL_OPTIONS}
        algorithm = getattr(torch.optim, self.case.algorithm)
        precisions = [torch.finfo(start.dtype) for start in self.start]
        exact = _course(algorithm, options, [start.clone() for start in self.start], self.gradients, lambda *_: None)

        generator = torch.Generator(self.subject.device).manual_seed(self.case.seed)

        def disturb(index: int, tensor: Tensor) -> None:
            _round_at_random(tensor, precisions[index], generator)

        copies = [_copies(start) for start in self.start]
        noisy_gradients = ([None if g is None else _copies(g.to_dense()) for g in row] for row in self.gradients)
        defaults = algorithm([torch.zeros(1)], **options).defaults
        nudged = _nudged(defaults, min(torch.finfo().eps, max(precision.eps for precision in precisions)))
        noisy = _course(algorithm, options | nudged, copies, noisy_gradients, disturb)
        return exact, [_tolerance(*row) for row in zip(exact, noisy, self.start, precisions, strict=True)]


def _course(
    algorithm: Any, options: dict[str, Any], params: list[Tensor], gradients: Any, disturb: Any
) -> list[Tensor]:
    optimizer = algorithm(params, **options, foreach=False)
    course = []
    for row in gradients:
        for index, (param, gradient) in enumerate(zip(params, row, strict=True)):
            param.grad = None if gradient is None else gradient.clone()
            if gradient is not None:
                state = (value for key, value in optimizer.state.get(param, {}).items() if key != "step")
                for tensor in (param, param.grad, *state):
                    disturb(index, tensor)
        optimizer.step()
        course.append([param.clone() for param in params])
    return _stacked(course)


def _stacked(course: list[list[Tensor]]) -> list[Tensor]:
    """For each parameter, its values by step."""
    return [expect.widen(torch.stack(column)) for column in zip(*course, strict=True)]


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


def _tolerance(exact: Tensor, noisy: Tensor, start: Tensor, precision: torch.finfo) -> Tensor:
    drift = (noisy - exact[:, None]).abs().nan_to_num(nan=math.inf, posinf=math.inf).amax(dim=1)
    size = torch.maximum(exact.abs(), expect.widen(start).abs()).clamp(min=precision.smallest_normal)
    tolerance = (_MULTIPLE * drift + _FLOOR_ULPS * precision.eps * size).nan_to_num(nan=math.inf, posinf=math.inf)
    # Where the trusted side is NaN in any precision, so must the implementation be.
    return tolerance.cummax(dim=0).values.masked_fill(exact.isnan() & noisy.isnan().all(dim=1), 0)


def _laid_out(values: Tensor, weight: Weight) -> Tensor:
    return values.mT.contiguous().mT.clone() if weight.transposed and values.dim() > 1 else values.clone()


def _sparse(dense: Tensor, step: int, repeated: bool) -> Tensor:
    """Every other row, as an embedding's gradient is: not coalesced, and maybe with each row in two unequal parts."""
    rows = torch.arange(step % 2, len(dense), 2, device=dense.device).flip(0)
    values = dense[rows]
    if repeated:
        rows, values = torch.cat([rows, rows]), torch.cat([values * 0.25, values * 0.75])
    return torch.sparse_coo_tensor(rows[None], values, dense.shape, check_invariants=True)
