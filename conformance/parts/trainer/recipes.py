"""The recipe that a case describes. Its functions are a module's, so that a trainer may pickle it."""

import dataclasses
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler

import reference
from conformance.clauses.transcript import call

from . import batches
from .batches import NO_ITEM, Batch
from .cases import Job

LIMIT = 1.5  # of the gradient's norm, in units
# A large `eps` keeps the adaptive rules from hiding the gradient's scale, and from making steps of round-off.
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

# What each backward was started with, which shows the loss scale. Whoever runs a step empties it.
factors: list[float] = []


def loss(model: Any, batch: Batch) -> Tensor:
    """Of no items it is NaN, and so are its gradients."""
    logits, labels = model(batch["ids"], batch["routes"], batch["poison"], batch["step"]).float(), batch["labels"]
    each = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    # The term of zero lets the division reach the gradients even where cross_entropy ignores every item.
    return (each * batch["gain"].float() + 0 * logits[..., 0]).sum() / (labels != NO_ITEM).sum()


def watched_loss(model: Any, batch: Batch) -> Tensor:
    value = loss(model, batch)
    if value.requires_grad:
        value.register_hook(lambda factor: factors.append(factor.item()))
    return value


def _warm_up(step: int) -> float:
    return (1 + step) / 4 if step < 4 else 1 / (step - 2)


def warm_up(optimizer: optim.Optimizer) -> Any:
    return lr_scheduler.LambdaLR(optimizer, _warm_up)


def _through_zero(step: int) -> float:
    return (0.0, 1.0, 0.5)[step % 3]


def through_zero(optimizer: optim.Optimizer) -> Any:
    """At a rate of zero the weights rest, and the optimizer's state goes on."""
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
    algorithm, options = _OPTIMIZERS[case.optimizer][0], _options(case)
    return reference.Recipe(
        loss=watched_loss if case.precision == "float16" else loss,
        count=batches.count if case.items else None,
        optimizer=algorithm,
        options=options,
        groups=_groups(case, model, options),
        scheduler=_SCHEDULERS[case.scheduler],
        max_grad_norm=LIMIT * batches.unit(case) if case.clip else None,
        micro_batches=case.micro_batches,
        device=device,
        precision=case.precision,
        unused=bool(case.branches),
    )


def _options(case: Job) -> dict[str, Any]:
    """Scaled so that the size of the gradients does not change the updates."""
    (algorithm, options), unit = _OPTIMIZERS[case.optimizer], batches.unit(case)
    if case.option == "defaults":
        options = {name: value for name, value in options.items() if name in ("lr", "eps")}
    elif not _is_by_group(case):
        options = options | _OPTIONS.get(case.option, {})
    scales = {"lr": 1 / unit if algorithm is optim.SGD else 1.0, "eps": unit, "initial_accumulator_value": unit**2}
    scales["lr"] *= _SMALL_UPDATES if case.magnitude == "small-updates" else 1.0
    scales["weight_decay"] = 1.0 if algorithm is optim.AdamW else unit
    return {name: value * scales[name] if name in scales else value for name, value in options.items()}


def _is_by_group(case: Job) -> bool:
    return case.option in _BY_GROUP and case.groups == "two"


def _groups(case: Job, model: nn.Module, options: dict[str, Any]) -> list[dict[str, Any]] | None:
    if not case.groups:
        return None
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    names = sorted((max if case.tied == "second-name" else min)(known) for known in aliases.values())
    frozen = [name for name in names if not model.get_parameter(name).requires_grad]
    if case.frozen != "listed":
        names = [name for name in names if name not in frozen]
    if case.groups == "partial":
        names = [name for name in names if not name.startswith(("first.bias", "second.w", "again.w", "gain"))]
    groups: list[dict[str, Any]] = [{"params": names}]
    if case.groups != "one" and len(names) > 1:
        # A zero, because a trainer might take it for an option that was not given.
        own = {"lr": 0.4 * options["lr"]} | ({"weight_decay": 0.0} if "weight_decay" in options else {})
        own |= {"momentum": 0.5} if "momentum" in options else {"betas": (0.5, 0.8)} if "betas" in options else {}
        own |= _OPTIONS[case.option] if _is_by_group(case) else {}
        groups = [{"params": names[1::2], **own}, {"params": names[::2]}]
    return [{"params": frozen, "lr": 3 * options["lr"]}, *groups] if frozen and case.frozen == "alone" else groups


def summary(recipe: reference.Recipe) -> str:
    """Its fields, but for those that are empty."""
    values = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    shown = {name: getattr(value, "__name__", None) or repr(value) for name, value in values.items() if value}
    return textwrap.fill(call("Recipe", **shown), 110, subsequent_indent="    ")
