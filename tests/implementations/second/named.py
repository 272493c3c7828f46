"""An optimizer wrapper whose checkpoints are keyed by parameter name."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Mapping, Set

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from . import fsdp
from .priming import prime
from .transfer import snapshot, stage

log = logging.getLogger(__name__)

SCHEDULER_OPTIONS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})


class NamedOptimizer(torch.optim.Optimizer):
    """Wraps `optimizer_class(params, *args, **kwargs)`, and shares its state, groups and defaults."""

    def __init__(self, named_parameters, optimizer_class, param_groups=None, module=None, *args, **kwargs):
        self.by_name = {}
        for name, param in named_parameters.items() if isinstance(named_parameters, Mapping) else named_parameters:
            if not isinstance(param, torch.Tensor) or self.by_name.setdefault(name, param) is not param:
                raise ValueError(f"{name!r} must name exactly one tensor")
        self.names = {param: name for name, param in self.by_name.items()}  # A tied parameter saves under its last.
        self.fsdp_module = module if isinstance(module, FullyShardedDataParallel) else None
        if param_groups is None:
            params = list(self.names)
        else:
            params = []
            for group in param_groups:
                params.append(self._checked_group(group, params))
        self.wrapped = optimizer_class(params, *args, **kwargs)
        self.__setstate__({})

    def __getstate__(self):
        return {key: vars(self)[key] for key in ("by_name", "names", "fsdp_module", "wrapped")}

    def __setstate__(self, state):
        # This sets up the hooks, where the base's __init__ would make groups too. It writes to the defaults it gets.
        super().__setstate__({**state, "defaults": {}})
        self.defaults = self.wrapped.defaults

    @property
    def state(self):
        return self.wrapped.state

    @property
    def param_groups(self):
        return self.wrapped.param_groups

    def step(self, closure=None):
        return self.wrapped.step() if closure is None else self.wrapped.step(closure)

    def zero_grad(self, *args, **kwargs):
        self.wrapped.zero_grad(*args, **kwargs)

    def init_state(self):
        """Create the state that a first step would, so that a checkpoint can be loaded. Returns the optimizer."""
        prime(self.wrapped)
        return self

    def add_param_group(self, param_group):
        """Add a copy of `param_group`, and return the copy."""
        self.wrapped.add_param_group(self._checked_group(param_group, self.param_groups))
        return self.param_groups[-1]

    def _checked_group(self, group, others):
        if not isinstance(group, dict) or "params" not in group:
            raise TypeError('a group is a dict with the key "params"')
        given = group["params"]
        params = [given] if isinstance(given, torch.Tensor) else list(given)
        for param in params:
            if not isinstance(param, torch.Tensor):
                raise ValueError(f"a group holds a {type(param).__name__} among its parameters")
            if param not in self.names:
                raise ValueError(f"a group holds a tensor of shape {tuple(param.shape)} that has no name")
        if isinstance(given, Set):  # Its order differs from rank to rank.
            params.sort(key=self.names.get)
        taken = {param for other in others for param in other["params"]}
        counts, aliases = Counter(params), Counter(self.by_name.values())
        for param, count in counts.items():
            if param in taken or count > aliases[param]:  # A tied parameter may be listed once for each name.
                raise ValueError(f"{self.names[param]!r} is listed twice")
        return {**group, "params": list(counts)}

    def state_dict(self):
        """A snapshot in sorted order, which is the same however the parameters and groups were declared."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        if self.fsdp_module is not None:
            state, groups = fsdp.gather(self.fsdp_module, self.wrapped)
        else:
            state = {self.names[param]: snapshot(entry) for param, entry in self.state.items() if entry}
            groups = [snapshot({**g, "params": [self.names[p] for p in g["params"]]}) for g in self.param_groups]
        groups = [dict(sorted({**group, "params": sorted(group["params"])}.items())) for group in groups]
        checkpoint = OrderedDict(
            param_groups=sorted(groups, key=lambda group: group["params"]),  # Stable, so empty groups keep their order.
            state={name: dict(sorted(state[name].items(), key=lambda item: str(item[0]))) for name in sorted(state)},
        )
        return self._through(self._optimizer_state_dict_post_hooks, checkpoint)

    def load_state_dict(self, state_dict):
        """Load all of `state_dict` that applies, or raise and load nothing. Returns the names whose state was set."""
        checkpoint = self._through(self._optimizer_load_state_dict_pre_hooks, dict(state_dict))
        if self.fsdp_module is not None:
            checkpoint = fsdp.scatter(self.fsdp_module, self.wrapped, checkpoint, self.names)
        writes = []
        with torch.no_grad():
            entries = self._stage_state(checkpoint.get("state", {}), writes)
            options = self._stage_groups(checkpoint.get("param_groups", ()))
            for target, source in writes:
                target.copy_(source)
        for param, entry in entries.items():
            self.state[param].update(entry)
        for group, values in options:
            group.update(values)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)
        return sorted(self.names[param] for param in entries)

    def _through(self, hooks, checkpoint):
        for hook in hooks.values():
            result = hook(self, checkpoint)
            checkpoint = checkpoint if result is None else result
        return checkpoint

    def _stage_state(self, saved_state, writes):
        entries = {}
        for name, saved in saved_state.items():
            if not isinstance(saved, Mapping):
                raise TypeError(f"the state of {name!r} is not a mapping")
            if name not in self.by_name:
                raise ValueError(f"the checkpoint has state for {name!r}, which names nothing here")
            param = self.by_name[name]
            if not saved or param in entries:
                continue
            live = self.state.get(param)
            if not live:
                raise ValueError(f"{name!r} has no state to load into; call init_state() first")
            if differing := live.keys() ^ saved.keys():
                raise ValueError(f"the state of {name!r} differs in its keys: {sorted(map(str, differing))}")
            entries[param] = stage(live, dict(saved), name, param.device, writes)
        return entries

    def _stage_groups(self, saved_groups):
        waiting = {}
        for group in self.param_groups:
            waiting.setdefault(frozenset(self.names[param] for param in group["params"]), []).append(group)
        options = []
        for saved in saved_groups:
            key = frozenset(self.names[self.by_name[n]] if n in self.by_name else n for n in saved["params"])
            if not waiting.get(key):
                log.warning("Skipping the options of saved group %s: no group here has those names", saved["params"])
                continue
            group = waiting[key].pop(0)
            if differing := (group.keys() ^ saved.keys()) - SCHEDULER_OPTIONS:
                raise ValueError(f"group {saved['params']} differs in its options: {sorted(differing)}")
            # Replaced, not written in place: a tensor `lr` may be shared with other groups and with the defaults.
            values = {k: snapshot(v, getattr(group.get(k), "device", None)) for k, v in saved.items() if k != "params"}
            options.append((group, values))
        return options
