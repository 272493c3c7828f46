"""Names the trained parameters, so that a name means the same weight in every layout."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import measuring

# What wrappers call the module that they hold. A layout may have one that another lacks.
_WRAPPED = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module"}
)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def memory_of(tensor: Tensor) -> Any:
    """Equal for a parameter and its entry in a `state_dict()`."""
    values = measuring.local(tensor)
    if type(values) not in (Tensor, nn.Parameter) or values.layout != torch.strided:
        return id(tensor)
    if not measuring.has_values(values) or values.numel() == 0:
        return id(tensor)
    return values.device, values.data_ptr(), values.shape, values.stride()


class ParameterNames:
    """A name from `weights()` comes first, then the one in its module, and then the parameter's position."""

    def __init__(self) -> None:
        self.from_listing: set[str] = set()
        self._by_memory: dict[Any, list[str]] = {}
        self._names: dict[Tensor, list[str]] = {}
        self._taken: set[str] = set()

    def learn_listing(self, listed: Mapping[str, Tensor]) -> None:
        self._by_memory = {}
        for name, tensor in listed.items():
            self._by_memory.setdefault(memory_of(tensor), []).append(name)

    def knows(self, parameter: Tensor) -> bool:
        return parameter in self._names

    def of(self, parameter: Tensor) -> list[str]:
        """A tied weight has several."""
        return self._names[parameter]

    def assign(self, parameters: list[Tensor], roots: Iterable[nn.Module]) -> None:
        new = [parameter for parameter in parameters if parameter not in self._names]
        in_modules = _names_in_modules(new, roots)
        for parameter in new:
            names = self._by_memory.get(memory_of(parameter), [])
            if names and self._taken.isdisjoint(names):
                self.from_listing.update(names)
                self._give(parameter, names)
        for parameter in new:
            if parameter not in self._names:
                self._give(parameter, self._unlisted_names(*in_modules.get(parameter, (None, []))))

    def _unlisted_names(self, root: nn.Module | None, names: list[str]) -> list[str]:
        if root is None:
            return [f"parameter {len(self._names)}"]
        listed = {unwrapped(name): name for aliases in self._by_memory.values() for name in aliases}
        names = [listed.get(name, name) for name in names]  # `weights()` may have given a copy
        prefixes = ["", f"{type(root).__name__}."]
        if self._names and "." not in names[0] and names[0] not in listed.values():
            del prefixes[0]  # a bare "weight" beside another model would tell the reader nothing
        prefixes += [f"{type(root).__name__}#{number}." for number in range(2, len(self._names) + 3)]
        prefix = next(prefix for prefix in prefixes if prefix + names[0] not in self._taken)
        return [prefix + name for name in names]

    def _give(self, parameter: Tensor, names: list[str]) -> None:
        self._names[parameter] = names
        self._taken.update(names)


def _names_in_modules(
    parameters: list[Tensor], roots: Iterable[nn.Module]
) -> dict[Tensor, tuple[nn.Module, list[str]]]:
    """Where several roots hold a parameter, the one with the most parameters names it."""
    wanted = set(parameters)
    listings = [(root, list(root.named_parameters(remove_duplicate=False))) for root in roots]
    listings.sort(key=lambda pair: (-len({parameter for _, parameter in pair[1]}), type(pair[0]).__name__))
    found: dict[Tensor, tuple[nn.Module, list[str]]] = {}
    for root, listing in listings:
        for name, parameter in listing:
            if parameter not in wanted:
                continue
            owner, names = found.setdefault(parameter, (root, []))
            if owner is root and unwrapped(name) not in names:
                names.append(unwrapped(name))
    return {tensor: (_innermost(root), names) for tensor, (root, names) in found.items()}


def _innermost(module: nn.Module) -> nn.Module:
    for name, child in module.named_children():
        if name in _WRAPPED:
            return _innermost(child)
    return module
