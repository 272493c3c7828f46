"""The features of a case, each of which has the clause that owns it.

A field that is declared `owned` is a feature wherever it differs from its default, and so is an operation whose class
has an `owner`. That is all that it takes for a failure to be blamed on the right clause.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from .case import Case, Operation, default_of

CaseT = TypeVar("CaseT", bound=Case)
Owner = str | Callable[[Any, Any], str]  # a function gets the case, and the part of it that has the field


class OwnedFeature(NamedTuple):
    owner: str
    name: str


def owned(owner: Owner, default: Any, by_value: bool = False, in_repr: bool = True) -> Any:
    """With `by_value`, each value is a feature of its own: one can be missing while the others work."""
    metadata = {"owner": owner, "by_value": by_value}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, repr=in_repr, metadata=metadata)
    return dataclasses.field(default=default, repr=in_repr, metadata=metadata)


def features(case: Case) -> frozenset[OwnedFeature]:
    return frozenset(_features(case, case))


def owners(case: Case) -> frozenset[str]:
    return frozenset(feature.owner for feature in _features(case, case))


def without(case: CaseT, unwanted: Collection[OwnedFeature]) -> CaseT:
    """Features that depend on the unwanted ones go with them."""
    return _without(case, case, unwanted).effective()


def name_of(kind: type, field: str) -> str:
    """A field of the case itself goes by its name alone."""
    return field if issubclass(kind, Case) else f"{kind.__name__}_{field}"


def _of_fields(case: Case, value: Any) -> Iterator[tuple[dataclasses.Field[Any], OwnedFeature]]:
    for field in dataclasses.fields(value):
        if "owner" in field.metadata and (present := getattr(value, field.name)) != default_of(field):
            owner, name = field.metadata["owner"], name_of(type(value), field.name)
            owner = owner(case, value) if callable(owner) else owner
            yield field, OwnedFeature(owner, f"{name} {present}" if field.metadata["by_value"] else name)


def _of_operation(value: Any) -> OwnedFeature | None:
    return OwnedFeature(value.owner, type(value).__name__) if isinstance(value, Operation) and value.owner else None


def _lists(value: Any) -> dict[str, list[Any]]:
    return {name: items for name, items in vars(value).items() if isinstance(items, list)}


def _features(case: Case, value: Any) -> Iterator[OwnedFeature]:
    if dataclasses.is_dataclass(value):
        yield from filter(None, [_of_operation(value)])
        yield from (feature for _, feature in _of_fields(case, value))
        yield from (feature for items in _lists(value).values() for item in items for feature in _features(case, item))


def _without(case: Case, value: Any, unwanted: Collection[OwnedFeature]) -> Any:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value

    def remains(item: Any) -> list[Any]:
        return item.plain() if _of_operation(item) in unwanted else [_without(case, item, unwanted)]

    lists = {name: [one for item in items for one in remains(item)] for name, items in _lists(value).items()}
    resets = {field.name: default_of(field) for field, feature in _of_fields(case, value) if feature in unwanted}
    return dataclasses.replace(value, **(lists | resets))
