"""How a part declares its features, their values and the constraints among them."""

import dataclasses
import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from conformance.clauses.case import Case, Operation
from conformance.clauses.ownership import name_of

Row = dict[str, Any]

_SIMPLE = {bool, int, float, str, tuple, type(None)}


class Among:
    """Values that count as one in the cover. Constraints must treat them alike, and see the first."""

    def __init__(self, *members: Any) -> None:
        self.members = members


@dataclass(frozen=True)
class Feature:
    """The first value is the plain one. It stands for the feature's absence, but in the design's first clause
    only if it is empty, zero or false.

    `owner` and `path` are needed only where the feature is not an owned field of its name. The last `costly` values
    are slow, or hide what others do. They are in no more cases than the cover needs, and in little company.
    """

    values: Sequence[Any]
    owner: str = ""
    path: str = ""
    costly: int = 0


@dataclass(frozen=True)
class Rule:
    names: tuple[str, ...]
    holds: Callable[..., object]


def as_rule(constraint: Rule | Callable[..., object]) -> Rule:
    if isinstance(constraint, Rule):
        return constraint
    return Rule(tuple(inspect.signature(constraint).parameters), constraint)


def requires(name: str, *any_of: str) -> Rule:
    return Rule((name, *any_of), lambda present, *others: not present or any(others))


def excludes(name: str, *others: str, when: Callable[[Any], object] = bool) -> list[Rule]:
    return [Rule((name, other), lambda one, two: not (two and when(one))) for other in others]


@dataclass(frozen=True, eq=False)
class Design:
    """A feature is named after its field: `dtype` in the case itself, `Param_dtype` in a part, `options_lr` in a dict.

    A constraint is a `Rule`, or a function whose parameters are named after features. Designs can share a list of
    them, since one about a feature that a design lacks does not apply.
    """

    kinds: Sequence[type]  # of the case, and of its parts
    features: Mapping[str, Feature | Sequence[Any]]
    constraints: Sequence[Rule | Callable[..., object]]
    build: Callable[[Row, random.Random], Case]  # all but the operations
    base: Sequence[str]  # the clauses that every case borrows from. The first owns what no field claims
    operations: Sequence[type[Operation]] = ()  # each is a feature
    filler: Callable[[], Operation] | None = None  # what goes between the others
    # What it takes for one kind of operation to come after another, or None if it cannot.
    order: Callable[[str, str], Row | None] = lambda first, second: {}
    read: Callable[[Any], Iterable[tuple[str, Any]]] = lambda case: ()  # the features that are no field
    # A clause's cases beyond the cover: see `Cover.again_with`; with features at random; and from Hypothesis.
    anchors: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    further: Mapping[str, int] = field(default_factory=dict)
    explored: int = 0
    density: float = 0.2  # the chance of a feature that the cover leaves free
    fixed: Row = field(default_factory=dict)  # the fields that tell its cases from those of another design

    def holds(self, case: Case) -> bool:
        return type(case) is self.kinds[0] and all(getattr(case, name) == value for name, value in self.fixed.items())

    def declared(self) -> dict[str, Feature]:
        """All features, each with its owner and path."""
        kinds = (*self.kinds, *self.operations)
        owners = {name_of(kind, one.name): one.metadata.get("owner") for kind in kinds for one in _fields(kind)}
        found = {kind.__name__: Feature((False, True), kind.owner or self.base[0]) for kind in self.operations}
        for name, given in self.features.items():
            found[name] = given if isinstance(given, Feature) else Feature(given)
        for name, one in found.items():
            owner = one.owner or owners.get(one.path or name) or self.base[0]
            assert isinstance(owner, str), f"{name} needs an owner, as that of its field varies"
            found[name] = dataclasses.replace(one, owner=owner, path=one.path or name)
        return found

    def rules(self) -> list[Rule]:
        known = self.declared().keys()
        rules = [rule for rule in map(as_rule, self.constraints) if known >= set(rule.names)]
        return rules + [self._within(kind, name) for kind in self.operations for name in self.fields_of(kind)]

    def _within(self, kind: type, name: str) -> Rule:
        return Rule((name, kind.__name__), lambda value, present: present or value is self.plain(name))

    def fields_of(self, kind: type) -> list[str]:
        return self._of_operations[kind]

    @cached_property
    def _of_operations(self) -> dict[type, list[str]]:
        return {kind: [n for n in self.features if n.startswith(f"{kind.__name__}_")] for kind in self.operations}

    def operation(self, kind: Any, row: Row, details: random.Random) -> Operation:
        indices = {one.name: details.randrange(12) for one in _fields(kind) if one.metadata.get("index")}
        paths = {name: getattr(self.features[name], "path", "") or name for name in self.fields_of(kind)}
        present = {
            path: row[name] for name, path in paths.items() if row[name] is not None and row[name] != self.plain(name)
        }
        return kind(**indices, **given(present, kind.__name__))

    def plain(self, name: str) -> Any:
        feature = self.features[name]
        return (feature.values if isinstance(feature, Feature) else feature)[0]

    def facts(self, case: Case) -> list[tuple[str, Any]]:
        """What a finished case holds, by the path of each field."""
        return [*self.read(case), *_facts(case)]


def given(row: Row, prefix: str) -> Row:
    """The values under a prefix that are present, by the rest of their names."""
    start = f"{prefix}_"
    return {name[len(start) :]: value for name, value in row.items() if value is not None and name.startswith(start)}


def fields(row: Row, kind: type) -> Row:
    """The values of the row that are fields of the case itself."""
    return {one.name: row[one.name] for one in _fields(kind) if one.name in row}


@cache
def _fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


@cache
def _paths(kind: Any) -> dict[str, str]:
    return {one.name: name_of(kind, one.name) for one in _fields(kind)}


def _facts(value: Any) -> list[tuple[str, Any]]:
    kind: Any = type(value)
    own = [(path, getattr(value, name)) for name, path in _paths(kind).items()]
    found = [(kind.__name__, True), *own]
    for path, present in own:
        if type(present) in _SIMPLE:
            continue
        for item in present if isinstance(present, list) else [present]:
            if isinstance(item, dict):
                found += [(f"{path}_{key}", inner) for key, inner in item.items()]
            elif dataclasses.is_dataclass(item):
                found += _facts(item)
    return found
