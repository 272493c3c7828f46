"""The name-keyed optimizer."""

from collections import OrderedDict

import torch

from . import flat_fsdp
from .loading import load
from .names import Names
from .priming import prime
from .values import duplicate


def forwarded(attribute):
    return property(
        lambda self: getattr(self._inner, attribute), lambda self, value: setattr(self._inner, attribute, value)
    )


class NamedOptimizer(torch.optim.Optimizer):
    state = forwarded("state")
    param_groups = forwarded("param_groups")
    defaults = forwarded("defaults")

    def __init__(self, named_parameters, optimizer_class, param_groups=None, module=None, *args, **kwargs):
        # The base constructor is skipped: the wrapped optimizer owns the groups and the state.
        names = Names(named_parameters)
        if param_groups is None:
            trained = names.parameters()
        else:
            trained = []
            for group in param_groups:
                trained.append(names.checked_group(group, trained))
        self.__setstate__({"_names": names, "_inner": optimizer_class(trained, *args, **kwargs), "module": module})

    def __getstate__(self):
        # Hooks and a scheduler's wrapper of step() stay behind, as in torch.optim.
        return {"_names": self._names, "_inner": self._inner, "module": self.module}

    def __setstate__(self, state):
        self.__dict__.update(state)
        for event in ("step", "state_dict", "load_state_dict"):
            setattr(self, f"_optimizer_{event}_pre_hooks", OrderedDict())
            setattr(self, f"_optimizer_{event}_post_hooks", OrderedDict())

    def step(self, *args, **kwargs):
        args = (self, *args)  # torch.optim shows its hooks the optimizer among the arguments
        for hook in list(self._optimizer_step_pre_hooks.values()):
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        loss = self._inner.step(*args[1:], **kwargs)
        for hook in list(self._optimizer_step_post_hooks.values()):
            hook(self, args, kwargs)
        return loss

    def zero_grad(self, set_to_none=True):
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group):
        self._inner.add_param_group(self._names.checked_group(param_group, self.param_groups))

    def init_state(self):
        prime(self._inner)

    def state_dict(self):
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        checkpoint = flat_fsdp.export(self.module, self._inner) if flat_fsdp.applies(self.module) else self._snapshot()
        return self._filtered(checkpoint, self._optimizer_state_dict_post_hooks)

    def load_state_dict(self, state_dict):
        checkpoint = self._filtered(dict(state_dict), self._optimizer_load_state_dict_pre_hooks)
        if flat_fsdp.applies(self.module):
            checkpoint = flat_fsdp.flatten(self.module, self._inner, self._names, checkpoint)
        load(self._inner, self._names, checkpoint)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _snapshot(self):
        state, groups = {}, []
        for group in self.param_groups:
            options = duplicate({key: value for key, value in group.items() if key != "params"})
            groups.append({**options, "params": self._names.of(group["params"])})
            for param in group["params"]:
                if self.state.get(param):
                    state[self._names.first[param]] = duplicate(self.state[param])
        return {"state": state, "param_groups": groups}

    def _filtered(self, checkpoint, hooks):
        for hook in hooks.values():
            replacement = hook(self, checkpoint)
            if replacement is not None:
                checkpoint = replacement
        return checkpoint
