"""A case is plain data. That one fact lets it be sent to ranks, stored in a reproducer, and shrunk."""

import dataclasses
import types
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self, TypeVar, get_args, get_origin, get_type_hints

from conformance.errors import UsageError

OpT = TypeVar("OpT", bound="Operation")


@dataclasses.dataclass(frozen=True)
class Case:
    """Every field has a default, which is its simplest value.

    Stored cases leave defaults out, so a field's name and default are part of the reproducer format.
    """

    seed: int = 0
    least_ranks: ClassVar[int] = 2  # where its clause runs on ranks
    timeouts: ClassVar[int] = 1  # how many times the usual timeout it may take

    def fits(self, world_size: int) -> bool:
        """Whether the case can run on so many ranks."""
        return True

    def suits(self, device_type: str) -> bool:
        """Whether its clause pins the case on this type of device."""
        return True

    def on(self, world_size: int) -> Self:
        """The same case, changed to start on this many ranks."""
        return self

    def stages(self, world_size: int) -> list[int]:
        """The world size of each stage. A later stage runs in other processes, like a job that resumes."""
        return [world_size]

    @property
    def on_ranks(self) -> bool:
        """Whether it needs several ranks even in a clause that otherwise runs in one process."""
        return False

    @property
    def uses_folder(self) -> bool:
        """Whether it needs a folder that all of its ranks see."""
        return False

    def start(self) -> Any:
        """The state before the first operation: plain data, which says what may come next."""

    def effective(self) -> Self:
        """The case without the fields that have no effect, and the operations that are not possible at their turn."""
        return self


@dataclasses.dataclass(frozen=True)
class Operation:
    """One item in a case's list of operations, such as a step or a load. It is stored with its class under `do`."""

    owner: ClassVar[str] = ""  # the clause that is about it, if it is a feature

    def possible(self, state: Any) -> bool:
        """Whether it can run in this state, which comes from `Case.start` and the operations before it."""
        return True

    def advance(self, state: Any) -> None:
        """Bring the state to what it is after this operation."""

    def plain(self) -> list[Any]:
        """The operations that replace this one when its feature is removed from a case."""
        return []

    def phase(self, case: Any) -> int:
        """Where generated cases put it: below 0 is early, 0 is anywhere, and above 0 is at the end."""
        return 0


def possible(ops: Iterable[OpT], state: Any) -> list[OpT]:
    """The operations that can run when their turn comes. `state` is advanced through them."""
    found = []
    for op in ops:
        if op.possible(state):
            op.advance(state)
            found.append(op)
    return found


def default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def to_data(value: Any) -> Any:
    """A case as Python literals. Fields at their default are left out, except those that `fixed` marks as shown."""
    if isinstance(value, list):
        return [to_data(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    data = {}
    if isinstance(value, Operation):
        data["do"] = type(value).__name__
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        if item != default_of(field) or field.metadata.get("shown"):
            data[field.name] = to_data(item)
    return data


def kinds_of(base: type) -> dict[str, Any]:
    """All classes that derive from `base`, by name."""
    found: dict[str, Any] = {}
    children: list[type] = base.__subclasses__()
    for child in children:
        found[child.__name__] = child
        found |= kinds_of(child)
    return found


def from_data(kind: Any, data: Any) -> Any:
    """The inverse of `to_data`. `kind` is the type to build: a case, or the annotation of one of its fields."""
    if isinstance(kind, types.UnionType):  # X | None
        if data is None:
            return None
        return from_data(get_args(kind)[0], data)
    if get_origin(kind) is list:
        return [from_data(get_args(kind)[0], item) for item in data]
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return data

    if issubclass(kind, Operation):
        operations = kinds_of(kind)
        if data.get("do") not in operations:
            raise UsageError(f"there is no operation {data.get('do')!r}, only {sorted(operations)}")
        data = dict(data)
        kind = operations[data.pop("do")]
    names = {field.name for field in dataclasses.fields(kind)}
    unknown = data.keys() - names
    if unknown:
        raise UsageError(f"a {kind.__name__} has no field {sorted(unknown)}, only {sorted(names)}")
    annotations = get_type_hints(kind)
    arguments = {}
    for name, item in data.items():
        arguments[name] = from_data(annotations[name], item)
    return kind(**arguments)


def simpler(value: Any) -> Iterator[Any]:
    """The variants of a case, or of a value in one, that have one thing less. The largest cuts come first."""
    if isinstance(value, list):
        yield from _simpler_lists(value)
    elif isinstance(value, tuple) and all(isinstance(item, str) for item in value):  # a set of names
        for names in _simpler_lists(list(value)):
            if names:
                yield tuple(names)
    elif isinstance(value, dict):
        for key in value:
            smaller = dict(value)
            del smaller[key]
            yield smaller
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _with_a_field_reset(value)
        yield from _with_a_simpler_field(value)


def _with_a_field_reset(value: Any) -> Iterator[Any]:
    for field in dataclasses.fields(value):
        current = getattr(value, field.name)
        default = default_of(field)
        default_is_no_shorter = isinstance(current, list) and len(default) >= len(current)
        if current != default and not default_is_no_shorter and not field.metadata.get("fixed"):
            yield dataclasses.replace(value, **{field.name: default})


def _with_a_simpler_field(value: Any) -> Iterator[Any]:
    for field in dataclasses.fields(value):
        current = getattr(value, field.name)
        for variant in simpler(current):
            yield dataclasses.replace(value, **{field.name: variant})
        if field.metadata.get("count") and current > 1:
            yield dataclasses.replace(value, **{field.name: current // 2})
            yield dataclasses.replace(value, **{field.name: current - 1})


def _simpler_lists(items: list[Any]) -> Iterator[list[Any]]:
    if len(items) > 3:
        yield items[: len(items) // 2]
        yield items[len(items) // 2 :]
    for index in reversed(range(len(items))):
        yield items[:index] + items[index + 1 :]
    for index, item in enumerate(items):
        for variant in simpler(item):
            yield [*items[:index], variant, *items[index + 1 :]]


def fixed(default: Any) -> Any:
    """A field that shrinking leaves alone, because the rest of the case depends on it."""
    return dataclasses.field(default=default, metadata={"fixed": True, "shown": bool(default)})


def count(default: int) -> Any:
    """A field that shrinking may lower, down to 1."""
    return dataclasses.field(default=default, metadata={"count": True, "fixed": True})


def index() -> Any:
    """A field that picks an item, such as a parameter, modulo their number. Generated cases draw it at random."""
    return dataclasses.field(default=0, metadata={"index": True})
