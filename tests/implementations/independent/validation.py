"""The option values that torch.optim turns down."""

import torch

NON_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "initial_accumulator_value")


def need(condition, text):
    if not condition:
        raise ValueError(text)


def validate(algorithm, options):
    tensors = [v for v in (options["lr"], *options.get("betas", ())) if isinstance(v, torch.Tensor)]
    need(all(tensor.numel() == 1 for tensor in tensors), "an option given as a tensor holds one number")
    for key in NON_NEGATIVE:
        value = options.get(key, 0)
        # Of the eight, only SGD lets NaN through.
        need(not value < 0 if algorithm == "SGD" else value >= 0, f"{key} cannot be {value}")
    for beta in options.get("betas", ()):
        need(0 <= beta < 1, f"a beta lies in [0, 1), unlike {beta}")
    if algorithm in ("Adam", "AdamW"):
        alike = any(all(isinstance(beta, kind) for beta in options["betas"]) for kind in (float, torch.Tensor))
        need(alike, "betas are two floats or two tensors")
        need(not (tensors and options["foreach"]) or options["capturable"], "tensor options rule out foreach")
    if "rho" in options:
        need(0 <= options["rho"] <= 1, "rho lies in [0, 1]")
    if "etas" in options:
        shrink, grow = options["etas"]
        need(0 < shrink < 1 < grow, "etas are one factor below 1 and one above")
    if options.get("nesterov"):
        need(options["momentum"] > 0 and options["dampening"] == 0, "nesterov needs undampened momentum")
    if options.get("fused"):
        need(not (options["foreach"] or options["differentiable"]), "fused rules out foreach and differentiable")
