"""The features of a case, each of which has the clause that owns it.

A field that is declared `owned` is a feature wherever it differs from its default, and so is an operation whose class
has an `owner`. That is all that it takes for a failure to be blamed on the right clause.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from .case import Case, Operation, default_of

CaseT = TypeVar("CaseT", bound=Case)


class Owned(NamedTuple):
    owner: str
    name: str


def owned(owner: str, default: Any, by_value: bool = False) -> Any:
    """With `by_value`, each value is a feature of its own: one can be missing while the others work."""
    return dataclasses.field(default=default, metadata={"owner": owner, "by_value": by_value})


def features(case: Case) -> frozenset[Owned]:
    return frozenset(_features(case))


def without(case: CaseT, unwanted: Collection[Owned]) -> CaseT:
    """Features that depend on the unwanted ones go with them."""
    return _without(case, unwanted).effective()


def _of_fields(value: Any) -> Iterator[tuple[dataclasses.Field[Any], Owned]]:
    for field in dataclasses.fields(value):
        if "owner" in field.metadata and (present := getattr(value, field.name)) != default_of(field):
            yield (
                field,
                Owned(field.metadata["owner"], f"{field.name} {present}" if field.metadata["by_value"] else field.name),
            )


def _of_operation(value: Any) -> Owned | None:
    return Owned(value.owner, type(value).__name__) if isinstance(value, Operation) and value.owner else None


def _lists(value: Any) -> dict[str, list[Any]]:
    return {name: items for name, items in vars(value).items() if isinstance(items, list)}


def _features(value: Any) -> Iterator[Owned]:
    if dataclasses.is_dataclass(value):
        yield from filter(None, [_of_operation(value)])
        yield from (feature for _, feature in _of_fields(value))
        yield from (feature for items in _lists(value).values() for item in items for feature in _features(item))


def _without(value: Any, unwanted: Collection[Owned]) -> Any:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    lists = {
        name: [_without(item, unwanted) for item in items if _of_operation(item) not in unwanted]
        for name, items in _lists(value).items()
    }
    resets = {field.name: default_of(field) for field, feature in _of_fields(value) if feature in unwanted}
    return dataclasses.replace(value, **(lists | resets))
