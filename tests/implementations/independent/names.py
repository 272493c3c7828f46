"""Which names belong to which parameter, and which groups are acceptable."""

import torch


class Names:
    def __init__(self, named_parameters):
        self.by_name = dict(named_parameters)
        self.first = {}
        for name, param in self.by_name.items():
            self.first.setdefault(param, name)

    def parameters(self):
        """Each parameter once, however many names it has."""
        return list(self.first)

    def of(self, params):
        return sorted(self.first[param] for param in params)

    def canonical(self, name):
        """The name under which this one's parameter is saved. An unknown name stands for itself."""
        return self.first[self.by_name[name]] if name in self.by_name else name

    def identity(self, names):
        return frozenset(self.canonical(name) for name in names)

    def checked_group(self, group, earlier):
        """A copy of ``group`` with its parameters in a list, unless it is malformed or overlaps ``earlier``."""
        if not isinstance(group, dict):
            raise TypeError(f"a group is a dict, not a {type(group).__name__}")
        if "params" not in group:
            raise ValueError("a group needs a 'params' entry")
        given = group["params"]
        params = [given] if isinstance(given, torch.Tensor) else list(given)
        taken = {param for other in earlier for param in other["params"]}
        for param in params:
            if not isinstance(param, torch.Tensor):
                raise TypeError(f"cannot train a {type(param).__name__}")
            if param not in self.first:
                raise ValueError(f"a parameter of shape {tuple(param.shape)} has no name")
            if param in taken:
                raise ValueError(f"{self.first[param]!r} already has a group")
        # Tied weights easily end up in one list twice.
        return {**group, "params": list(dict.fromkeys(params))}
