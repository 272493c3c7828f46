"""The second judge: the same schedule in one process and in float64. Where it and DDP disagree, DDP decides."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

import reference

from ..compare import expect, tolerance
from ..subject import Subject
from . import models
from .cases import Training
from .judge import Contest, shrink_weights
from .models import Model, Moment


def course(subject: Subject, case: Training, update: Callable[[Model], Callable[[], object]]) -> Iterator[Model]:
    """The model after each pass, with the mean gradients in `.grad`. `update(model)()` then moves the weights."""
    model = Model(case).to(subject.device)
    models.fill(subject, model, case.seed, 0)
    for param in model.parameters():
        param.data = param.data if param.is_complex() else param.data.double()
    move = update(model)

    def loss(replica: nn.Module, batch: dict[str, Any]) -> Tensor:
        return models.loss(replica(*batch["arguments"]), case)

    for step, one in case.steps():
        model.train(not one.mode.startswith("eval"))
        moments = [Moment(rank, step) for rank in range(subject.world_size)]
        batches = [{"arguments": (models.batch(subject, case, at), at)} for at in moments]
        means = reference.mean_gradients(model, batches, loss) if one.trains else {}
        for name, param in model.named_parameters():
            kept = param.grad if one.before == "keep" else None
            param.grad = _sum(kept, means.get(name))
        yield model
        if one.trains:
            move()


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other


def gradients(subject: Subject, case: Training) -> list[dict[str, Tensor | None]]:
    """For each pass, when the weights move as `ReplicaLoop` moves them."""
    return [
        {name: expect.snapshot(param.grad) for name, param in model.named_parameters()}
        for model in course(subject, case, lambda model: lambda: shrink_weights(model))
    ]


def gradient_slack(contest: Contest) -> Callable[[int, str], float]:
    """The oracle runs only once a gradient differs from DDP's at all."""
    exact = functools.cache(lambda: gradients(contest.subject, contest.case))
    records = contest.ddp.records
    return lambda step, name: tolerance.round_off(records[step - 1].parameters[name][1], exact()[step - 1][name])
