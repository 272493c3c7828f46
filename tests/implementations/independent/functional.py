"""What the functional optimizers share: arguments, gradients, state and the write to the parameter."""

from types import SimpleNamespace

import torch

from .validation import validate


def real(tensor):
    """Complex numbers are trained as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def plain(option):
    if isinstance(option, tuple | list):
        return tuple(plain(item) for item in option)
    return option.item() if isinstance(option, torch.Tensor) else option


class Memory:
    """One parameter's state: stored in the parameter's precision, handed out in at least single precision."""

    def __init__(self, weight):
        self.count = 0
        self.dtype = weight.dtype
        self.slots = {}

    def get(self, key, initial=0.0):
        return wide(self.slots[key]) if key in self.slots else initial

    def put(self, key, value):
        self.slots[key] = value.to(self.dtype, copy=True)
        return self.get(key)

    def blend(self, key, decay, sample):
        return self.put(key, (1 - decay) * sample + decay * self.get(key))


class Functional:
    """A subclass lists its options with their defaults, and gives ``change``: what to subtract from the weight."""

    positional = ()
    keyword = ()
    takes_sparse = False

    def __init__(self, params, *args, _allow_empty_param_list=False, **kwargs):
        self.defaults = self._bind(args, kwargs)
        validate(type(self).__name__, self.defaults)
        self.params = list(params)
        if not self.params and not _allow_empty_param_list:
            raise ValueError("there are no parameters to train")
        self.state = {}

    def _bind(self, args, kwargs):
        if len(args) > len(self.positional):
            raise TypeError(f"at most {len(self.positional)} options may be given by position")
        given = dict(zip(self.positional, args, strict=False))
        known = {**self.positional, **self.keyword}
        wrong = (kwargs.keys() - known.keys()) | (kwargs.keys() & given.keys())
        if wrong:
            raise TypeError(f"unknown or repeated options: {sorted(wrong)}")
        return {**known, **given, **kwargs}

    def step(self, gradients):
        gradients = list(gradients)
        if len(gradients) != len(self.params):
            raise ValueError(f"{len(gradients)} gradients for {len(self.params)} parameters")
        for grad in gradients:
            self._check_layout(grad)
        for param, grad in zip(self.params, gradients, strict=False):
            self.step_param(param, grad)

    @torch.no_grad()
    def step_param(self, param, grad):
        if grad is None:
            return
        self._check_layout(grad)
        o = SimpleNamespace(**{key: plain(value) for key, value in self.defaults.items()})
        weight = real(param)
        if param not in self.state:
            self.state[param] = Memory(weight)
        memory = self.state[param]
        memory.count += 1
        w, g = wide(weight), wide(real(grad.to_dense()))
        if o.maximize:
            g = -g
        decay = getattr(o, "weight_decay", 0)
        if decay and self.decouples(o):
            w = w - (o.lr * decay) * w
        elif decay:
            g = decay * w + g
        change = self.change(o, memory, g)
        if grad.is_sparse:
            change = self.confined(change, grad)
        weight.copy_(w - change)

    def decouples(self, o):
        return False

    def confined(self, change, sparse_grad):
        return change

    def _check_layout(self, grad):
        if grad is not None and grad.is_sparse:
            if not self.takes_sparse:
                raise TypeError(f"{type(self).__name__} needs dense gradients")
            if self.defaults["weight_decay"]:
                raise RuntimeError("weight decay needs dense gradients")
