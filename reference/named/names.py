"""Which names a parameter goes by, and which groups of parameters are valid."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

Group = dict[str, Any]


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
        return frozenset(self.first[self.parameters[name]] if name in self.parameters else name for name in names)

    def checked_groups(self, groups: Iterable[Any], existing: Iterable[Group]) -> list[Group]:
        """Copies of the groups with `params` as a list, so that a refusal leaves the caller's dicts alone."""
        taken = {parameter for group in existing for parameter in group["params"]}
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
        members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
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
    """A bare parameter of two rows would unpack as a pair."""
    pairs = given.items() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            found = type(pair[-1] if isinstance(pair, tuple | list) and pair else pair).__name__
            raise TypeError(
                f"named_parameters must pair names with tensors, and holds a {found}: pass model.named_parameters()"
            )
        yield pair[0], pair[1]
