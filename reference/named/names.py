"""Which names a parameter goes by, and which groups of parameters are valid."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..arguments import refuse_used_generator

Group = dict[str, Any]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Those of all groups, in order."""
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


class Names:
    """Names and parameters, both ways. A tied parameter is saved under the first of its names."""

    def __init__(self, named_parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.first: dict[Tensor, str] = {}
        for name, parameter in _pairs(named_parameters):
            if self.parameters.setdefault(name, parameter) is not parameter:
                raise ValueError(f"two parameters are named {name!r}: give each a name of its own")
            self.first.setdefault(parameter, name)
        self.by_id = {id(parameter): name for parameter, name in self.first.items()}  # a tensor's own hash is slow

    def __reduce__(self) -> tuple[Any, ...]:
        return Names, (self.parameters,)  # the parameters of a copy have other ids

    def of(self, group: Group) -> list[str]:
        return sorted([self.by_id[id(parameter)] for parameter in group["params"]])

    def identity(self, names: Iterable[str]) -> frozenset[str]:
        """What identifies a group of these names, whichever alias each of them is."""
        first_names = set()
        for name in names:
            if name in self.parameters:
                name = self.by_id[id(self.parameters[name])]
            first_names.add(name)
        return frozenset(first_names)

    def checked_groups(self, groups: Iterable[Any], existing: Iterable[Group]) -> list[Group]:
        """Copies of the groups with `params` as a list, so that a refusal leaves the caller's dicts alone."""
        taken: set[Tensor] = set()
        for group in existing:
            taken.update(group["params"])
        checked = []
        for group in groups:
            members = self._members(group)
            for parameter in members:
                if parameter in taken:
                    raise ValueError(f"parameter {self.first[parameter]!r} is in two groups: keep it in one")
            taken.update(members)
            checked.append({**group, "params": members})
        return checked

    def _members(self, group: Any) -> list[Tensor]:
        if not isinstance(group, dict):
            raise AssertionError(f"a group must be a dict, not a {type(group).__name__}: pass {{'params': [...]}}")
        if "params" not in group:
            raise AssertionError(f"a group needs the key 'params', and this one has only {list(group)}")
        members = group["params"]
        refuse_used_generator("a group's 'params'", members)
        if isinstance(members, Tensor):
            members = [members]
        members = list(members)
        for member in members:
            if not isinstance(member, Tensor):
                raise TypeError(f"a group's 'params' must hold tensors, not a {type(member).__name__}")
            if member not in self.first:
                raise ValueError(
                    f"a group holds a parameter of shape {tuple(member.shape)} that has no name: "
                    "include it in named_parameters"
                )
        return list(dict.fromkeys(members))  # a tied parameter may be listed once for each name


def _pairs(given: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(given, Mapping):
        given = given.items()
    if not isinstance(given, Iterable):
        raise _no_pair(given)
    for pair in given:
        if not isinstance(pair, tuple | list) or not pair:  # a bare parameter of two rows would unpack as a pair
            raise _no_pair(pair)
        if len(pair) != 2 or not isinstance(pair[1], Tensor):
            raise _no_pair(pair[-1])
        yield pair[0], pair[1]


def _no_pair(found: object) -> TypeError:
    return TypeError(
        f"named_parameters must pair names with tensors, and holds a {type(found).__name__}: "
        "pass model.named_parameters()"
    )
