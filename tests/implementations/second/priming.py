"""Making an optimizer create its state without training."""

import torch

from .functional import ALGORITHMS


@torch.no_grad()
def prime(optimizer):
    """Give state to every trainable parameter that has none, by a step on zero gradients that is then undone."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    weights = {p: p.detach().clone() for p in params if p.requires_grad and not optimizer.state.get(p)}
    if not weights:
        return
    # With no decay, such a step leaves the known algorithms nothing to remember but that it was taken.
    known = isinstance(optimizer, ALGORITHMS)
    decays = [(g, g["weight_decay"]) for g in optimizer.param_groups if known and "weight_decay" in g]
    grads = [param.grad for param in params]
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        for param in params:
            param.grad = torch.zeros_like(param) if param in weights else None
        optimizer.step()
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                param.grad = grad
        for param, weight in weights.items():
            param.copy_(weight)
    for param in weights if known else ():
        entry = optimizer.state.get(param, {})
        for key in entry.keys() & {"step", "exp_inf"}:  # Adamax has put eps into exp_inf.
            entry[key] = entry[key].zero_() if isinstance(entry[key], torch.Tensor) else 0
