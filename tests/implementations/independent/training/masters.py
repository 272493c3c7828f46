"""The float32 weights that are trained. The model holds only a copy, in the precision that it computes in."""

import torch

from .collectives import spread

NARROW = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def canonical_names(model):
    """Each name of a parameter to its first in the alphabet, which no order of declaration can change."""
    aliases = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(param, []).append(name)
    return {name: min(names) for names in aliases.values() for name in names}


class Masters:
    def __init__(self, model, precision):
        if precision not in NARROW:
            raise ValueError(f"precision is {precision!r}; choose one of {list(NARROW)}")
        self.model = model
        self.canonical = canonical_names(model)
        self.values = {
            name: model.get_parameter(name).detach().clone(memory_format=torch.contiguous_format)
            for name in sorted(set(self.canonical.values()))
        }
        if NARROW[precision]:
            model.to(NARROW[precision])
        self.copies = {name: model.get_parameter(name) for name in self.values}
        spread([*self.values.values(), *self.buffers().values()], source=0)
        self.refresh(self.values)

    def buffers(self):
        return dict(sorted(self.model.named_buffers(remove_duplicate=False)))

    @torch.no_grad()
    def refresh(self, names):
        for name in names:
            self.copies[name].copy_(self.values[name])

    @torch.no_grad()
    def restore(self, weights, buffers):
        for name, value in self.values.items():
            value.copy_(weights[name])
        for name, buffer in self.buffers().items():
            buffer.copy_(buffers[name])
        self.refresh(self.values)
