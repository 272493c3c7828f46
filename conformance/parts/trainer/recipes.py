"""The recipe that a case describes. Its functions are defined at module level, so that a trainer may pickle it."""

import dataclasses
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler

import reference
from conformance.clauses.transcript import call

from . import batches, models
from .batches import NO_ITEM, Batch
from .cases import Job

MAX_GRAD_NORM = 1.5  # times `batches.gradient_scale`
# A large `eps` keeps the adaptive rules from hiding the gradient's scale, and from turning round-off into whole steps.
_OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], dict[str, Any]]] = {
    "sgd": (optim.SGD, {"lr": 0.1}),
    "momentum": (optim.SGD, {"lr": 0.05, "momentum": 0.8, "dampening": 0.2, "weight_decay": 0.05}),
    "adamw": (optim.AdamW, {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}),
    "adam": (optim.Adam, {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.05}),
    "amsgrad": (optim.Adam, {"lr": 0.02, "betas": (0.7, 0.6), "eps": 0.01, "weight_decay": 0.05, "amsgrad": True}),
    "adagrad": (optim.Adagrad, {"lr": 0.05, "lr_decay": 0.2, "eps": 0.01}),
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "maximize": {"maximize": True},
    "nesterov": {"nesterov": True, "dampening": 0.0},
    "amsgrad": {"amsgrad": True, "betas": (0.7, 0.6)},  # a short memory, so that the maximum is not the last value
    "decoupled_weight_decay": {"decoupled_weight_decay": True},
    "weight_decay": {"weight_decay": 0.05},
    "initial_accumulator_value": {"initial_accumulator_value": 0.01},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
_BY_GROUP = ("maximize", "nesterov")  # where there are two groups, only one of them has these
_SMALL_UPDATES = 2.0**-8  # of the rate: a step is then below half an ulp of most weights in float16

# The gradient that reached the loss in each backward, which shows the loss scale. Whoever runs a step empties it.
loss_factors: list[float] = []


def loss(model: Any, batch: Batch) -> Tensor:
    """The mean over the items. With no items it is NaN, and so are its gradients."""
    logits = model(batch["ids"], batch["routes"], batch["poison"], batch["step"]).float()
    labels = batch["labels"]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    # The term of zero lets the division reach the gradients even where cross_entropy ignores every item.
    return (losses * batch["gain"].float() + 0 * logits[..., 0]).sum() / (labels != NO_ITEM).sum()


def recording_loss(model: Any, batch: Batch) -> Tensor:
    """The same, and its backward adds to `loss_factors`."""
    value = loss(model, batch)
    if value.requires_grad:
        value.register_hook(lambda factor: loss_factors.append(factor.item()))
    return value


def _warm_up(step: int) -> float:
    if step < 4:
        return (1 + step) / 4
    return 1 / (step - 2)


def warm_up(optimizer: optim.Optimizer) -> Any:
    return lr_scheduler.LambdaLR(optimizer, _warm_up)


def _through_zero(step: int) -> float:
    return (0.0, 1.0, 0.5)[step % 3]


def through_zero(optimizer: optim.Optimizer) -> Any:
    """At a rate of zero the weights stay as they are, and the optimizer's state still changes."""
    return lr_scheduler.LambdaLR(optimizer, _through_zero)


def halving(optimizer: optim.Optimizer) -> Any:
    """Each rate comes from the last one, and not from the number of the step."""
    return lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)


def one_cycle(optimizer: optim.Optimizer) -> Any:
    """It moves the momentum too, where there is one."""
    rates = [2 * group["lr"] for group in optimizer.param_groups]
    cycles = "betas" in optimizer.defaults or bool(optimizer.defaults.get("momentum"))
    return lr_scheduler.OneCycleLR(optimizer, rates, 60, pct_start=0.06, div_factor=4, cycle_momentum=cycles)


_SCHEDULERS = {"": None, "warm-up": warm_up, "halving": halving, "one-cycle": one_cycle, "through-zero": through_zero}


def recipe(case: Job, model: nn.Module, device: torch.device) -> reference.Recipe:
    """`model` only supplies names."""
    algorithm, _ = _OPTIMIZERS[case.optimizer]
    options = _options(case)
    return reference.Recipe(
        loss=recording_loss if case.precision == "float16" else loss,
        count=batches.count if case.items else None,
        optimizer=algorithm,
        options=options,
        groups=_groups(case, model, options),
        scheduler=_SCHEDULERS[case.scheduler],
        max_grad_norm=MAX_GRAD_NORM * batches.gradient_scale(case) if case.clip else None,
        micro_batches=case.micro_batches,
        device=device,
        precision=case.precision,
        unused=bool(case.branches),
    )


def _options(case: Job) -> dict[str, Any]:
    """Scaled so that the size of the gradients does not change the updates."""
    algorithm, options = _OPTIMIZERS[case.optimizer]
    if case.option == "defaults":
        options = {name: value for name, value in options.items() if name in ("lr", "eps")}
    elif not _is_by_group(case):
        options = options | _OPTIONS.get(case.option, {})

    scale = batches.gradient_scale(case)
    factors = {"lr": 1.0, "eps": scale, "initial_accumulator_value": scale**2, "weight_decay": scale}
    if algorithm is optim.SGD:
        factors["lr"] = 1 / scale
    if case.magnitude == "small-updates":
        factors["lr"] *= _SMALL_UPDATES
    if algorithm is optim.AdamW:  # its decay does not go through the gradient
        factors["weight_decay"] = 1.0
    scaled = dict(options)
    for name in options.keys() & factors.keys():
        scaled[name] *= factors[name]
    return scaled


def _is_by_group(case: Job) -> bool:
    return case.option in _BY_GROUP and case.groups == "two"


def _groups(case: Job, model: nn.Module, options: dict[str, Any]) -> list[dict[str, Any]] | None:
    if not case.groups:
        return None
    pick_name = max if case.tied == "second-name" else min
    names = sorted(pick_name(aliases) for aliases in models.aliases(model))
    frozen = [name for name in names if not model.get_parameter(name).requires_grad]
    if case.frozen != "listed":
        names = [name for name in names if name not in frozen]
    if case.groups == "partial":
        names = [name for name in names if not name.startswith(("first.bias", "second.w", "again.w", "gain"))]

    groups: list[dict[str, Any]] = []
    if frozen and case.frozen == "alone":
        groups.append({"params": frozen, "lr": 3 * options["lr"]})
    if case.groups != "one" and len(names) > 1:
        groups.append({"params": names[1::2], **_group_options(case, options)})
        groups.append({"params": names[::2]})
    else:
        groups.append({"params": names})
    return groups


def _group_options(case: Job, defaults: dict[str, Any]) -> dict[str, Any]:
    """For the one group that has options of its own."""
    options = {"lr": 0.4 * defaults["lr"]}
    if "weight_decay" in defaults:
        options["weight_decay"] = 0.0  # a trainer might take a zero for an option that was not given
    if "momentum" in defaults:
        options["momentum"] = 0.5
    elif "betas" in defaults:
        options["betas"] = (0.5, 0.8)
    if _is_by_group(case):
        options |= _OPTIONS[case.option]
    return options


def summary(recipe: reference.Recipe) -> str:
    """For the transcript: the fields that are not empty."""
    shown = {}
    for field in dataclasses.fields(recipe):
        value = getattr(recipe, field.name)
        if value:
            shown[field.name] = getattr(value, "__name__", None) or repr(value)
    return textwrap.fill(call("Recipe", **shown), 110, subsequent_indent="    ")
