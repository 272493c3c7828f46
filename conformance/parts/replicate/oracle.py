"""The second judge: the same passes in one process and in float64. Where it and DDP disagree, DDP decides."""

from typing import Any

import torch
from torch import Tensor, nn

import reference
from conformance.clauses.subject import Subject
from conformance.clauses.transcript import Scope
from conformance.compare import expect

from . import layers, model
from .cases import Training
from .passes import KEEPING, Pass, Train


def gradients(subject: Subject, case: Training) -> list[dict[str, Tensor | None]]:
    """For each pass, of a case that has no features but those of `replicate.gradients`."""
    scope = Scope({**vars(layers), **vars(model), "device": subject.device}, shown=False)
    scope.run("\n".join(model.source(case)))
    module, found = scope["model"], []
    model.fill(subject, module, case.seed, 0)
    model.cast(module, torch.float64)

    def loss(replica: nn.Module, batch: dict[str, Any]) -> Tensor:
        return model.loss(replica(*batch["arguments"])) * case.scale

    for step, op in enumerate((one for one in case.ops if isinstance(one, Pass) for _ in range(one.times)), 1):
        if module.training == op.in_eval:
            module.train(not op.in_eval)
        if isinstance(op, Train):
            inputs = [
                (model.batch(subject, case.seed, rank, step), layers.Moment(rank, step))
                for rank in range(subject.world_size)
            ]
            means = reference.mean_gradients(module, [{"arguments": one} for one in inputs], loss)
            for name, param in module.named_parameters():
                terms = [
                    one for one in (param.grad if op.before in KEEPING else None, means.get(name)) if one is not None
                ]
                param.grad = sum(terms[1:], terms[0]) if terms else None
        found.append({name: expect.snapshot(param.grad) for name, param in module.named_parameters()})
        if isinstance(op, Train):
            model.shrink(module)
    return found
