"""The passes of a case in one process and in float64. DDP's distance from them shows its own round-off."""

from typing import Any

import torch
from torch import Tensor, nn

import reference
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope
from conformance.compare import expect

from . import model_source, values
from .cases import Training
from .layers import ForwardInfo
from .operations.passes import KEEPING, Pass, Train


def gradients(subject: Subject, case: Training) -> list[dict[str, Tensor | None]]:
    """The gradients after each pass. The case must have no features but those of `replicate.gradients`."""
    scope = Scope({**model_source.NAMES, "device": subject.device}, shown=False)
    scope.run("\n".join(model_source.lines(case)))
    model = scope["model"]
    values.fill(subject, model, case.seed, 0)
    values.cast(model, torch.float64)

    passes: list[Pass] = []
    for op in case.ops:
        if isinstance(op, Pass):
            passes += [op] * op.times

    after_each_pass = []
    for step, op in enumerate(passes, 1):
        if model.training == op.in_eval:  # only at a change, which leaves a block that starts in eval mode so
            model.train(not op.in_eval)
        if isinstance(op, Train):
            if op.before not in KEEPING:
                model.zero_grad()
            _add_mean_gradients(subject, case, model, step)
            values.shrink(model)
        after_each_pass.append({name: expect.snapshot(param.grad) for name, param in model.named_parameters()})
    return after_each_pass


def _add_mean_gradients(subject: Subject, case: Training, model: nn.Module, step: int) -> None:
    def loss(replica: nn.Module, batch: dict[str, Any]) -> Tensor:
        return values.loss(replica(batch["x"], batch["at"])) * case.scale

    batches = []
    for rank in range(subject.world_size):
        batches.append({"x": values.batch(subject, case.seed, rank, step), "at": ForwardInfo(rank, step)})
    means = reference.mean_gradients(model, batches, loss)
    for name, param in model.named_parameters():
        mean = means.get(name)
        if param.grad is None:
            param.grad = mean
        elif mean is not None:
            param.grad = param.grad + mean
