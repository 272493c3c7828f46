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
    """Values that count as one for coverage: a case takes any of them. Constraints see the first for all."""

    def __init__(self, *members: Any) -> None:
        self.members = members


@dataclass(frozen=True)
class Feature:
    """The values that a feature takes in generated cases.

    The first is the plain value, which stands for the feature's absence and need not be covered. In the design's first
    clause it does need to be, unless it is empty, zero or false.

    `owner` and `path` are needed only where the feature is not an owned field of the same name. The last `costly`
    values are slow, or hide what others do, so they get only the cases that coverage needs, with few other features.
    """

    values: Sequence[Any]
    owner: str = ""
    path: str = ""
    costly: int = 0


@dataclass(frozen=True)
class Rule:
    """A constraint: `holds` gets the values of the features in `names`, and says whether they go together."""

    names: tuple[str, ...]
    holds: Callable[..., object]


def as_rule(constraint: Rule | Callable[..., object]) -> Rule:
    if isinstance(constraint, Rule):
        return constraint
    return Rule(tuple(inspect.signature(constraint).parameters), constraint)


def requires(name: str, *any_of: str) -> Rule:
    """If `name` is present, so is at least one of `any_of`."""
    return Rule((name, *any_of), lambda present, *others: not present or any(others))


def excludes(name: str, *others: str, when: Callable[[Any], object] = bool) -> list[Rule]:
    """If `when(value of name)` is true, none of `others` is present."""
    return [Rule((name, other), lambda value, other_value: not (other_value and when(value))) for other in others]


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
        """Whether a case is one of this design's."""
        return type(case) is self.kinds[0] and all(getattr(case, name) == value for name, value in self.fixed.items())

    def declared(self) -> dict[str, Feature]:
        """All features, the operations first, each with its owner and path filled in."""
        owners_by_path = {}
        for kind in (*self.kinds, *self.operations):
            for declared_field in _fields(kind):
                owners_by_path[name_of(kind, declared_field.name)] = declared_field.metadata.get("owner")

        found = {}
        for operation in self.operations:
            found[operation.__name__] = Feature((False, True), operation.owner or self.base[0])
        for name in self.features:
            found[name] = self._feature(name)
        for name, feature in found.items():
            path = feature.path or name
            owner = feature.owner or owners_by_path.get(path) or self.base[0]
            assert isinstance(owner, str), f"{name} needs an owner, as that of its field varies"
            found[name] = dataclasses.replace(feature, owner=owner, path=path)
        return found

    def _feature(self, name: str) -> Feature:
        """A bare list of values is short for a `Feature`."""
        feature = self.features[name]
        if isinstance(feature, Feature):
            return feature
        return Feature(feature)

    def rules(self) -> list[Rule]:
        """The constraints that apply to this design, and one for each field of an operation."""
        known = self.declared().keys()
        rules = []
        for rule in map(as_rule, self.constraints):
            if known >= set(rule.names):
                rules.append(rule)
        for kind in self.operations:
            for name in self.fields_of(kind):
                rules.append(self._needs_its_operation(kind, name))
        return rules

    def _needs_its_operation(self, kind: type, name: str) -> Rule:
        return Rule((name, kind.__name__), lambda value, present: present or value is self.plain(name))

    def fields_of(self, kind: type) -> list[str]:
        """The names of the features that are fields of this kind of operation."""
        return self._of_operations[kind]

    @cached_property
    def _of_operations(self) -> dict[type, list[str]]:
        names: dict[type, list[str]] = {}
        for kind in self.operations:
            names[kind] = [name for name in self.features if name.startswith(f"{kind.__name__}_")]
        return names

    def operation(self, kind: Any, row: Row, details: random.Random) -> Operation:
        """Build an operation with the row's values. Its `index()` fields are drawn from `details`."""
        indices = {}
        for declared_field in _fields(kind):
            if declared_field.metadata.get("index"):
                indices[declared_field.name] = details.randrange(12)
        values_by_path = {}
        for name in self.fields_of(kind):
            if row[name] is not None and row[name] != self.plain(name):
                values_by_path[self._feature(name).path or name] = row[name]
        return kind(**indices, **given(values_by_path, kind.__name__))

    def plain(self, name: str) -> Any:
        """The value that stands for a feature's absence."""
        return self._feature(name).values[0]

    def facts(self, case: Case) -> list[tuple[str, Any]]:
        """What a finished case holds, by the path of each field."""
        return [*self.read(case), *_facts(case)]


def given(row: Row, prefix: str) -> Row:
    """The values under a prefix that are not None: `given({"options_lr": 0.1}, "options")` is `{"lr": 0.1}`."""
    start = f"{prefix}_"
    values = {}
    for name, value in row.items():
        if value is not None and name.startswith(start):
            values[name.removeprefix(start)] = value
    return values


def fields(row: Row, kind: type) -> Row:
    """The values of the row that are fields of the case itself."""
    return {declared.name: row[declared.name] for declared in _fields(kind) if declared.name in row}


@cache
def _fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


@cache
def _paths(kind: Any) -> dict[str, str]:
    return {declared.name: name_of(kind, declared.name) for declared in _fields(kind)}


def _facts(value: Any) -> list[tuple[str, Any]]:
    kind: Any = type(value)
    own = [(path, getattr(value, name)) for name, path in _paths(kind).items()]
    found = [(kind.__name__, True), *own]
    for path, present in own:
        if type(present) in _SIMPLE:
            continue
        items = present if isinstance(present, list) else [present]
        for item in items:
            if isinstance(item, dict):
                for key, inner in item.items():
                    found.append((f"{path}_{key}", inner))
            elif dataclasses.is_dataclass(item):
                found += _facts(item)
    return found
