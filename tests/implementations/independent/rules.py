"""The eight update rules, out of place. Options that only pick a kernel are taken and have no effect."""

import math
from types import MappingProxyType

import torch

from .functional import Functional

COMMON = {"maximize": False, "foreach": None, "differentiable": False}


def options(**defaults):
    return MappingProxyType(defaults)


class SGD(Functional):
    positional = options(lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False)
    keyword = options(**COMMON, fused=None)
    takes_sparse = True

    def change(self, o, memory, g):
        if not o.momentum:
            return o.lr * g
        # The first gradient enters undampened.
        share = 1 if memory.count == 1 else 1 - o.dampening
        velocity = memory.put("velocity", share * g + o.momentum * memory.get("velocity"))
        if o.nesterov:
            return o.lr * g + (o.lr * o.momentum) * velocity
        return o.lr * velocity


class Adam(Functional):
    positional = options(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False)
    keyword = options(**COMMON, capturable=False, fused=None, decoupled_weight_decay=False)

    def decouples(self, o):
        return o.decoupled_weight_decay

    def change(self, o, memory, g):
        beta1, beta2 = o.betas
        mean = memory.blend("mean", beta1, g)
        power = memory.put("power", ((1 - beta2) * g) * g + beta2 * memory.get("power"))
        if o.amsgrad:
            power = memory.put("peak", torch.maximum(power, memory.get("peak", power)))
        # Both bias corrections are folded into scalars, which rescales eps.
        root = math.sqrt(1 - beta2**memory.count)
        rate = o.lr * root / (1 - beta1**memory.count)
        return rate * (mean / (power.sqrt() + o.eps * root))


class AdamW(Adam):
    positional = options(**{**Adam.positional, "weight_decay": 1e-2})
    keyword = options(**COMMON, capturable=False, fused=None)

    def decouples(self, o):
        return True


class Adamax(Functional):
    positional = options(lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, foreach=None)
    keyword = options(**COMMON, capturable=False)

    def change(self, o, memory, g):
        mean = memory.blend("mean", o.betas[0], g)
        norm = memory.put("norm", (g.abs() + o.eps).clamp(min=o.betas[1] * memory.get("norm")))
        return o.lr * (mean / norm / (1 - o.betas[0] ** memory.count))


class Adagrad(Functional):
    positional = options(lr=1e-2, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10, foreach=None)
    keyword = options(**COMMON, fused=None)
    takes_sparse = True

    def change(self, o, memory, g):
        total = memory.put("total", g * g + memory.get("total", o.initial_accumulator_value))
        return o.lr * (g / (total.sqrt() + o.eps)) / (1 + o.lr_decay * (memory.count - 1))

    def confined(self, change, sparse_grad):
        # Without eps, entries that were never touched would be 0 / 0.
        touched = torch.zeros(change.shape, dtype=torch.bool, device=change.device)
        touched[tuple(sparse_grad.coalesce().indices())] = True
        return change.where(touched, 0)


class Adadelta(Functional):
    positional = options(lr=1.0, rho=0.9, eps=1e-6, weight_decay=0, foreach=None)
    keyword = options(**COMMON, capturable=False)

    def change(self, o, memory, g):
        power = memory.put("power", ((1 - o.rho) * g) * g + o.rho * memory.get("power"))
        move = (memory.get("moves") + o.eps) ** 0.5 * (g / (power + o.eps).sqrt())
        memory.blend("moves", o.rho, move * move)
        return o.lr * move


class RMSprop(Functional):
    positional = options(
        lr=1e-2,
        alpha=0.99,
        eps=1e-8,
        weight_decay=0,
        momentum=0,
        centered=False,
        capturable=False,
        foreach=None,
        maximize=False,
        differentiable=False,
    )
    keyword = options()

    def change(self, o, memory, g):
        spread = memory.put("power", ((1 - o.alpha) * g) * g + o.alpha * memory.get("power"))
        if o.centered:
            spread = spread - memory.blend("mean", o.alpha, g).square()
        direction = g / (o.eps + spread.sqrt())
        if o.momentum > 0:
            direction = memory.put("velocity", direction + o.momentum * memory.get("velocity"))
        return o.lr * direction


class Rprop(Functional):
    positional = options(lr=1e-2, etas=(0.5, 1.2), step_sizes=(1e-6, 50))
    keyword = options(**COMMON, capturable=False)

    def change(self, o, memory, g):
        # The product, not the two signs: where it underflows, torch.optim sees no trend either.
        trend = (g * memory.get("previous")).to(memory.dtype)
        size = memory.get("size", torch.full_like(g, o.lr))
        size = torch.where(trend > 0, size * o.etas[1], torch.where(trend < 0, size * o.etas[0], size))
        size = memory.put("size", size.clamp(*o.step_sizes))
        return size * memory.put("previous", g.masked_fill(trend < 0, 0)).sign()
