"""Keeps a named checkpoint readable by `torch.load(weights_only=True)`, whatever the options and the state hold.

A checkpoint of tensors and plain data is left as it is.
"""

import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from torch.optim import Optimizer

from ..portable import Codec, are_atoms, is_plain
from .names import Group, Names

# A rate from NumPy stays a number in its group, where other code reads it. Its type is kept under this key.
NUMPY_OPTIONS = "numpy_options"


def pack(checkpoint: dict[str, Any], optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """`checkpoint` must have groups of its own, which are changed."""
    if not checkpoint or _is_plain(checkpoint):  # with FSDP's rank0_only, the other ranks have an empty dict
        return checkpoint
    originals = _replace_numpy_numbers(checkpoint["param_groups"])
    if originals:
        checkpoint[NUMPY_OPTIONS] = originals
    return _codec(optimizer, names).pack(checkpoint, "the optimizer's state_dict()")


def unpack(checkpoint: dict[str, Any], optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """The values that were packed. Functions and classes are taken from `optimizer`."""
    if _is_plain(checkpoint) and NUMPY_OPTIONS not in checkpoint:
        return checkpoint
    states = {name: dict(state) for name, state in checkpoint["state"].items()}
    groups = [dict(group) for group in checkpoint["param_groups"]]
    unpacked = _codec(optimizer, names).unpack({**checkpoint, "state": states, "param_groups": groups})
    _restore_numpy_numbers(unpacked["param_groups"], unpacked.pop(NUMPY_OPTIONS, []))
    return unpacked


def values_in_order(optimizer: Optimizer, names: Names) -> list[Any]:
    """All options and state, in an order that does not depend on how groups and parameters were listed."""
    values: list[Any] = []
    for group in sorted(optimizer.param_groups, key=names.of):
        for key in sorted(group.keys() - {"params"}, key=str):
            values.append(group[key])
    for name in sorted(names.first.values()):
        values.append(optimizer.state.get(names.parameters[name]))
    return values


def _codec(optimizer: Optimizer, names: Names) -> Codec:
    codec = Codec()
    codec.learn(values_in_order(optimizer, names))
    return codec


def _is_plain(checkpoint: Mapping[str, Any]) -> bool:
    states = checkpoint["state"].values()
    # There may be many thousands of states, so no Python code runs for each.
    if not {dict}.issuperset(map(type, states)):
        return False
    if not are_atoms(chain.from_iterable(map(dict.values, states))) and not is_plain(list(states)):
        return False
    return is_plain(checkpoint["param_groups"])


def _replace_numpy_numbers(groups: Iterable[Group]) -> list[tuple[Any, ...]]:
    numpy = sys.modules.get("numpy")
    originals = []
    for group in groups:
        for key, value in group.items():
            if numpy is not None and isinstance(value, numpy.number) and are_atoms([value.item()]):
                originals.append((min(group["params"], default=None), key, value))
                group[key] = value.item()
    return originals


def _restore_numpy_numbers(groups: Iterable[Group], originals: Iterable[tuple[Any, ...]]) -> None:
    by_place = {(first_name, key): value for first_name, key, value in originals}
    for group in groups:
        first_name = min(group["params"], default=None)
        for key, value in group.items():
            original = by_place.get((first_name, key))
            # An option that was edited since the save stays as it was edited.
            if original is not None and isinstance(value, int | float | complex) and original.item() == value:
                group[key] = original
