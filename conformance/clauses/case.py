"""A case is plain data. That one fact lets it be sent to ranks, stored in a reproducer, and shrunk."""

import dataclasses
import types
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self, TypeVar, get_args, get_origin, get_type_hints

from conformance.errors import UsageError

CaseT = TypeVar("CaseT")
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
        """The same case, to start on so many ranks."""
        return self

    def stages(self, world_size: int) -> list[int]:
        """The world size of each stage. A later one runs in other processes, as a job does that was started again."""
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
        """Without what has no effect beside the rest, or is not possible where it stands."""
        return self


@dataclasses.dataclass(frozen=True)
class Operation:
    """One of several kinds in a list. It is stored with its class's name under `do`."""

    owner: ClassVar[str] = ""  # the clause that is about it, if it is a feature

    def possible(self, state: Any) -> bool:
        return True

    def advance(self, state: Any) -> None:
        """Bring the state to what it is after this operation."""

    def plain(self) -> list[Any]:
        """What takes its place in a case that goes without its feature."""
        return []

    def phase(self, case: Any) -> int:
        """Below 0 if it must come early in a case, and above if it ends one."""
        return 0


def possible(ops: Iterable[OpT], state: Any) -> list[OpT]:
    """Those that can run in turn. `state` is advanced through them."""
    found = []
    for op in ops:
        if op.possible(state):
            op.advance(state)
            found.append(op)
    return found


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def to_data(value: Any) -> Any:
    """Python literals, without the fields that have their default, but for those that say what a thing is."""
    if dataclasses.is_dataclass(value):
        values = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return ({"do": type(value).__name__} if isinstance(value, Operation) else {}) | {
            field.name: to_data(item)
            for field, item in values
            if item != default_of(field) or field.metadata.get("shown")
        }
    return [to_data(item) for item in value] if isinstance(value, list) else value


def kinds_of(base: type) -> dict[str, Any]:
    """All classes that derive from `base`, by name."""
    found: dict[str, Any] = {}
    children: list[type] = base.__subclasses__()
    for one in children:
        found |= {one.__name__: one, **kinds_of(one)}
    return found


def from_data(kind: Any, data: Any) -> Any:
    if isinstance(kind, type) and issubclass(kind, Operation):
        if data.get("do") not in (kinds := kinds_of(kind)):
            raise UsageError(f"there is no operation {data.get('do')!r}, only {sorted(kinds)}")
        kind, data = kinds[data["do"]], {name: item for name, item in data.items() if name != "do"}
    if isinstance(kind, types.UnionType):
        return None if data is None else from_data(get_args(kind)[0], data)
    if get_origin(kind) is list:
        return [from_data(get_args(kind)[0], item) for item in data]
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return data
    hints = get_type_hints(kind)
    hints = {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    if unknown := data.keys() - hints.keys():
        raise UsageError(f"a {kind.__name__} has no field {sorted(unknown)}, only {sorted(hints)}")
    return kind(**{name: from_data(hints[name], item) for name, item in data.items()})


def simpler(value: CaseT) -> Iterator[CaseT]:
    """Variants with one thing less: the boldest cuts first."""
    if isinstance(value, list):
        yield from _shorter(value)  # type: ignore[misc]
    elif isinstance(value, tuple) and all(isinstance(item, str) for item in value):  # a set of names
        yield from (tuple(items) for items in _shorter(list(value)) if items)  # type: ignore[misc]
    elif isinstance(value, dict):
        yield from ({key: item for key, item in value.items() if key != gone} for gone in value)  # type: ignore[misc]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            present, default = getattr(value, field.name), default_of(field)
            grows = isinstance(present, list) and len(default) >= len(present)
            if present != default and not grows and not field.metadata.get("fixed"):
                yield dataclasses.replace(value, **{field.name: default})
        for field in dataclasses.fields(value):
            for item in simpler(getattr(value, field.name)):
                yield dataclasses.replace(value, **{field.name: item})
            if field.metadata.get("count") and (count := getattr(value, field.name)) > 1:
                yield from (dataclasses.replace(value, **{field.name: less}) for less in (count // 2, count - 1))


def _shorter(items: list[Any]) -> Iterator[list[Any]]:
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
    """A field that picks one of whatever there is, and wraps around. Generated cases draw it at random."""
    return dataclasses.field(default=0, metadata={"index": True})
