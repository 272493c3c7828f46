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
    """A feature that a case has. `owner` is a clause id."""

    owner: str
    name: str


def owned(owner: Owner, default: Any, by_value: bool = False, in_repr: bool = True) -> Any:
    """Declare a field of a case as a feature of the clause `owner`, wherever it differs from `default`.

    With `by_value`, each value is a feature of its own, so one can be unsupported while the others work. The `repr` of
    a case goes into the digest of its clause, and `in_repr=False` leaves the field out of that.
    """
    metadata = {"owner": owner, "by_value": by_value}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, repr=in_repr, metadata=metadata)
    return dataclasses.field(default=default, repr=in_repr, metadata=metadata)


def features(case: Case) -> frozenset[OwnedFeature]:
    return frozenset(_features(case, case))


def owners(case: Case) -> frozenset[str]:
    return frozenset(feature.owner for feature in _features(case, case))


def without(case: CaseT, unwanted: Collection[OwnedFeature]) -> CaseT:
    """The case without these features. Those that depend on them go too."""
    return _without(case, case, unwanted).effective()


def name_of(kind: type, field: str) -> str:
    """The name of a field's feature: `dtype` for a field of the case itself, and `Param_dtype` for one of a `Param`."""
    if issubclass(kind, Case):
        return field
    return f"{kind.__name__}_{field}"


def _field_features(case: Case, value: Any) -> Iterator[tuple[dataclasses.Field[Any], OwnedFeature]]:
    """Each owned field of `value` that differs from its default, with the feature that it stands for."""
    for field in dataclasses.fields(value):
        if "owner" not in field.metadata:
            continue
        current = getattr(value, field.name)
        if current == default_of(field):
            continue
        owner = field.metadata["owner"]
        if callable(owner):
            owner = owner(case, value)
        name = name_of(type(value), field.name)
        if field.metadata["by_value"]:
            name = f"{name} {current}"
        yield field, OwnedFeature(owner, name)


def _operation_feature(value: Any) -> OwnedFeature | None:
    if isinstance(value, Operation) and value.owner:
        return OwnedFeature(value.owner, type(value).__name__)
    return None


def _features(case: Case, value: Any) -> Iterator[OwnedFeature]:
    """`value` is the case, or an item of one of its lists at any depth."""
    if not dataclasses.is_dataclass(value):
        return
    operation = _operation_feature(value)
    if operation is not None:
        yield operation
    for _, feature in _field_features(case, value):
        yield feature
    for items in vars(value).values():
        if isinstance(items, list):
            for item in items:
                yield from _features(case, item)


def _without(case: Case, value: Any, unwanted: Collection[OwnedFeature]) -> Any:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    changes: dict[str, Any] = {}
    for name, items in vars(value).items():
        if not isinstance(items, list):
            continue
        changes[name] = []
        for item in items:
            if _operation_feature(item) in unwanted:
                changes[name] += item.plain()
            else:
                changes[name].append(_without(case, item, unwanted))
    for field, feature in _field_features(case, value):
        if feature in unwanted:
            changes[field.name] = default_of(field)
    return dataclasses.replace(value, **changes)
