"""The arguments that the checks of loops and of scripts have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

from conformance import limits
from conformance.errors import UsageError
from conformance.training.layout import Layout

MOST_UPDATES = 1000
_MOST_MICRO_BATCHES = 64


def layouts(world_sizes: Any, micro_batches: Any) -> list[Layout]:
    """Each world size, and 1, with each number of micro-batches. The smallest come first."""
    sizes = _counts("the world sizes", world_sizes, limits.MOST_RANKS)
    counts = _counts("the numbers of micro-batches", micro_batches, _MOST_MICRO_BATCHES)
    return sorted(Layout(size, count) for size in {1, *sizes} for count in counts)


def properties(only: Any, known: Sequence[str]) -> list[str]:
    if only is None:
        return list(known)
    names = as_list("properties", only)
    for name in names:
        limits.require_choice("a property", name, known)
    return [name for name in known if name in names]


def as_list(name: str, values: Any) -> list[Any]:
    """One value stands for a list of it."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    listed = list(values)
    if not listed:
        raise UsageError(f"the list of {name} is empty: give at least one value")
    return listed


def _counts(name: str, values: Any, most: int) -> set[int]:
    listed = as_list(name, values)
    for value in listed:
        limits.require_count(f"each of {name}", value, 1, most)
    return set(map(int, listed))
