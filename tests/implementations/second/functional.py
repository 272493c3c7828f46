"""Optimizers that take gradients as arguments, and their registry."""

from types import MappingProxyType

import torch
from torch import optim


class Functional:
    """Runs `algorithm` on an alias of each parameter: the alias has the same memory, and a `.grad` of its own."""

    algorithm: type[optim.Optimizer]
    takes_sparse = False

    def __init__(self, params, *args, _allow_empty_param_list=False, **kwargs):
        if isinstance(params, torch.Tensor):
            raise TypeError("params is one tensor; put it in a list")
        self.params = tuple(params)
        if not self.params and not _allow_empty_param_list:
            raise ValueError("nothing to optimize")
        if not all(isinstance(p, torch.Tensor) and (p.is_leaf or p.retains_grad) for p in self.params):
            raise ValueError("only leaf tensors can be optimized")
        try:  # The engines come later, but bad options should fail now.
            self.options = self.algorithm([torch.zeros(1)], *args, **kwargs).defaults
        except RuntimeError as error:
            raise ValueError(f"conflicting options: {error}") from error
        self._arguments = args, kwargs
        # One engine a parameter, because DDP steps its buckets from several threads.
        self._engines = {}

    def step(self, gradients):
        """Update each of `params` with its gradient. Returns how many had one."""
        gradients = tuple(gradients)
        if len(gradients) != len(self.params):
            raise TypeError(f"step() takes {len(self.params)} gradients, not {len(gradients)}")
        for grad in gradients:
            self._check(grad)
        return sum(self.step_param(param, grad) for param, grad in zip(self.params, gradients, strict=True))

    def step_param(self, param, grad):
        """Update any one parameter. Returns whether it had a gradient."""
        if grad is None:
            return False
        self._check(grad)
        if param not in self._engines:
            args, kwargs = self._arguments
            self._engines[param] = self.algorithm([param.detach()], *args, **kwargs)
        engine = self._engines[param]
        (alias,) = engine.param_groups[0]["params"]
        alias.data = param.detach()  # The parameter may have been given other memory since the last step.
        # Some kernels write to the gradient. Whoever asks for foreach has chosen speed over that.
        alias.grad = grad.detach() if self.options["foreach"] else grad.detach().clone()
        try:
            engine.step()
        finally:
            alias.grad = None
        return True

    def _check(self, grad):
        if grad is not None and grad.is_sparse and not self.takes_sparse:
            raise TypeError(f"{self.algorithm.__name__} needs dense gradients")


class Adadelta(Functional):
    algorithm = optim.Adadelta


class Adagrad(Functional):
    algorithm = optim.Adagrad
    takes_sparse = True


class Adam(Functional):
    algorithm = optim.Adam


class Adamax(Functional):
    algorithm = optim.Adamax


class AdamW(Functional):
    algorithm = optim.AdamW


class RMSprop(Functional):
    algorithm = optim.RMSprop


class Rprop(Functional):
    algorithm = optim.Rprop


class SGD(Functional):
    algorithm = optim.SGD
    takes_sparse = True


ALGORITHMS = tuple(cls.algorithm for cls in Functional.__subclasses__())
_registry = {cls.algorithm: cls for cls in Functional.__subclasses__()}
# Read-only, so that nothing can get round "the first registration wins".
functional_optim_map = MappingProxyType(_registry)


def register_functional_optim(key, optim):
    """Register `optim` unless `key` is taken. Returns the class that holds the key."""
    return _registry.setdefault(key, optim)


def as_functional_optim(optim_cls, *args, **kwargs):
    """Build the class registered for `optim_cls` with no parameters, for use through `step_param`."""
    if optim_cls not in _registry:
        raise TypeError(f"{optim_cls!r} is not registered; see register_functional_optim")
    return _registry[optim_cls]((), *args, **{**kwargs, "_allow_empty_param_list": True})
