"""The gradients of each step of a case. They depend on its seed, and not on the weights."""

import math

import torch
from torch import Tensor

from conformance.clauses.subject import Subject

from .cases import SPARSE, Trajectory, Weight

Gradients = list[Tensor | None]  # of one step, for each weight


def gradients_by_step(subject: Subject, case: Trajectory, absent: list[set[int]]) -> list[Gradients]:
    """`absent` holds, for each step, the indices of the weights that get None."""
    by_step: list[Gradients] = [[] for _ in absent]
    for index, weight in enumerate(case.weights):
        for step, gradient in enumerate(_dense_values(subject, case, index, len(absent))):
            if index in absent[step]:
                by_step[step].append(None)
            else:
                by_step[step].append(_in_its_layout(gradient, weight, step))
    return by_step


def _dense_values(subject: Subject, case: Trajectory, index: int, steps: int) -> Tensor:
    """One weight's gradients, with the steps along the first dimension."""
    weight = case.weights[index]
    dtype = getattr(torch, weight.dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = subject.random((steps, *weight.shape), wide, case.seed, index, "gradients")
    step = torch.arange(steps, device=values.device).view(steps, *[1] * len(weight.shape))
    match weight.gradients:
        case "steady":
            values = values[:1] * (0.5 + values.abs())
        case "alternating":
            values = values[:1] * (0.5 + values.abs()) * (1 - 2 * (step % 2))
        case "fading":
            values = values / (1 + step) ** 2
        case "gaps":
            values = values * (values.abs() > 0.7)
        case "zeros":
            values = values * (values.abs() > math.inf)  # a product keeps the signs: some are -0.0
        case "late":
            values = values * (step >= steps - 2)
        case "nan" | "inf" if values.numel():
            values[steps // 2].view(-1)[0] = float(weight.gradients)
    return (values * case.scale).to(dtype)


def _in_its_layout(gradient: Tensor, weight: Weight, step: int) -> Tensor:
    if weight.transposed and gradient.dim() > 1:
        gradient = gradient.mT.contiguous().mT
    if weight.gradients not in SPARSE or (weight.gradients == "sometimes" and step % 2 == 1):
        return gradient
    return _to_sparse(gradient, weight.gradients, step)


def _to_sparse(dense: Tensor, kind: str, step: int) -> Tensor:
    """Every other row, uncoalesced like an embedding's gradient. For "repeated", each row comes in two parts."""
    if kind == "elements":  # like the gradient of `gather` with `sparse_grad`
        positions = torch.arange(dense.numel(), device=dense.device).view(dense.shape)
        return (dense * (positions % 2 == step % 2)).to_sparse()
    rows = torch.arange(step % 2, len(dense), 2, device=dense.device).flip(0)
    values = dense[rows]
    if kind == "repeated":
        rows = torch.cat([rows, rows])
        values = torch.cat([values * 0.25, values * 0.75])
    return torch.sparse_coo_tensor(rows[None], values, dense.shape, check_invariants=True)


def copy_to_pass(gradient: Tensor | None, weight: Weight) -> Tensor | None:
    """A copy for the implementation. It may be a view with other strides than the weight, as `autograd.grad` gives."""
    if gradient is None:
        return None
    if gradient.is_sparse:
        return gradient.clone()
    match weight.view:
        case "graph":
            return gradient.clone().requires_grad_() * 1
        case "strided":
            return torch.stack([-gradient, gradient], dim=-1)[..., 1]
        case "transposed" if weight.transposed and gradient.dim() > 1:
            return gradient.contiguous().clone()
        case "transposed" if gradient.dim() > 1:
            return gradient.mT.contiguous().mT.clone()
        case "conjugate":
            return gradient.conj().clone().conj()
    return gradient.clone()
