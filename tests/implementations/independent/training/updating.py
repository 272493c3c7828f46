"""The optimizer, shared out by whole parameters so that rules which see a matrix as one, such as Adafactor, work.

Every rank builds the whole optimizer and scheduler but hands gradients only to what it owns, so state grows only there.
"""

from copy import deepcopy

import torch.distributed as dist

from .collectives import spread


def share_out(values, world_size):
    """Name to rank: the largest first, each to the rank that has least so far."""
    loads, owners = [0] * world_size, {}
    for name in sorted(values, key=lambda name: -values[name].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += values[name].numel()
    return owners


def options_of(group):
    return deepcopy({key: value for key, value in group.items() if key != "params"})


class Updater:
    def __init__(self, masters, recipe):
        self.values = masters.values
        self.owners = share_out(self.values, dist.get_world_size())
        groups = [{"params": list(self.values)}] if recipe.groups is None else recipe.groups
        members = [sorted(masters.canonical[name] for name in group["params"]) for group in groups]
        self.names = [name for names in members for name in names]  # as the optimizer numbers them
        param_groups = [
            {**options_of(group), "params": [self.values[name] for name in names]}
            for group, names in zip(groups, members, strict=True)
        ]
        self.optimizer = recipe.optimizer(param_groups, **options_of(recipe.options))
        self.scheduler = recipe.scheduler(self.optimizer) if recipe.scheduler else None

    def owns(self, name):
        return self.owners[name] == dist.get_rank()

    def update(self, gradients):
        for name, gradient in gradients.items():
            if self.owns(name):
                self.values[name].grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        if self.scheduler:
            self.scheduler.step()
        for rank in range(dist.get_world_size()):
            spread([self.values[name] for name in gradients if self.owners[name] == rank], source=rank)

    def own_state(self):
        # Adagrad makes state at once, also for what this rank never steps.
        numbered = self.optimizer.state_dict()["state"]
        return {self.names[index]: state for index, state in numbered.items() if self.owns(self.names[index])}

    def settings(self):
        return {
            "groups": [options_of(group) for group in self.optimizer.param_groups],
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
        }

    def restore(self, states, settings):
        own = {index: states[name] for index, name in enumerate(self.names) if name in states and self.owns(name)}
        pairs = zip(settings["groups"], self.optimizer.state_dict()["param_groups"], strict=True)
        groups = [{**saved, "params": fresh["params"]} for saved, fresh in pairs]
        self.optimizer.load_state_dict({"state": own, "param_groups": groups})
        if self.scheduler:
            self.scheduler.load_state_dict(settings["scheduler"])
