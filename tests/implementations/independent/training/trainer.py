"""The four methods of a trainer."""

import torch
from torch.utils._pytree import tree_map_only

from . import storage
from .collectives import together, total
from .gradients import Gradients
from .masters import Masters
from .scaling import LossScale
from .updating import Updater


class Trainer:
    def __init__(self, model, recipe):
        self.recipe, self.device = recipe, torch.device(recipe.device)
        self.model = model.to(self.device)
        self.masters = Masters(self.model, recipe.precision)
        self.updater = Updater(self.masters, recipe)
        self.gradients = Gradients({name: self.masters.copies[name] for name in self.updater.names}, self.device)
        self.scale = LossScale(recipe.precision)

    def step(self, batches):
        self._accumulate([tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), b) for b in batches])
        self.gradients.reduce()
        # After the sum, which carries one rank's inf or NaN to all.
        if self.scale.dynamic and not self.gradients.finite():
            self.scale.fall()
            return
        self.gradients.unscale(self.scale.value)
        if self.recipe.max_grad_norm is not None:
            self.gradients.clip(self.recipe.max_grad_norm)
        used = self.gradients.used()
        self.updater.update(used)
        self.masters.refresh(used)
        self.scale.succeed()

    def _accumulate(self, batches):
        counts = [float(self.recipe.count(batch)) if self.recipe.count else 1.0 for batch in batches]
        items = total(sum(counts), self.device)
        self.gradients.clear()
        for batch, count in zip(batches, counts, strict=True):
            if count == 0:
                continue  # its loss may be NaN, and no rank waits for this backward
            self.model.zero_grad(set_to_none=True)
            loss = self.recipe.loss(self.model, batch)
            if loss.requires_grad:
                (loss.float() * (self.scale.value * count / items)).backward()
            self.gradients.collect()

    def weights(self):
        return {alias: self.masters.values[name] for alias, name in self.masters.canonical.items()}

    def save(self, folder):
        weights = {name: value for name, value in self.masters.values.items() if self.updater.owns(name)}
        shard = {"weights": weights, "states": self.updater.own_state()}
        common = {"buffers": self.masters.buffers(), "settings": self.updater.settings(), "scale": self.scale.state()}
        storage.write(folder, shard, common, self.device)

    def load(self, folder):
        with together("load the checkpoint", self.device):
            shards, common = storage.read(folder)
            weights = {name: value for shard in shards for name, value in shard["weights"].items()}
            states = {name: state for shard in shards for name, state in shard["states"].items()}
            self.masters.restore(weights, common["buffers"])
            self.updater.restore(states, common["settings"])
            self.scale.restore(common["scale"])


def make_trainer(model, recipe):
    return Trainer(model, recipe)
