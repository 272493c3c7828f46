"""Rewrites values so that `torch.load(weights_only=True)` reads them, and brings them back with their types.

What that loader refuses becomes a tuple `(MARK, kind, pieces)` of plain data. Functions and classes are never stored:
they are saved as names, and the side that loads must already hold them. So a file cannot choose what code runs.
"""

import collections
import copy
import functools
import types
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .pieces import put_together, take_apart

MARK = "torchcert.packed"

_ATOMS = frozenset({type(None), bool, int, float, complex, str, Tensor, torch.Size, torch.dtype, torch.device})
_DICTS = (dict, OrderedDict, Counter)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
# These are known everywhere, since a defaultdict may be created long after its owner.
_FACTORIES = (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter, collections.deque)


def are_atoms(values: Iterable[Any]) -> bool:
    return _ATOMS.issuperset(map(type, values))


def is_plain(value: Any) -> bool:
    """Whether there is nothing in it to pack or to unpack."""
    if type(value) in _DICTS:
        return are_atoms(value) and is_plain(list(value.values()))
    if type(value) in (list, tuple) and not _is_packed(value):
        return are_atoms(value) or all(map(is_plain, value))
    return type(value) in _ATOMS


def copy_data(value: Any, shared: Iterable[Any] = ()) -> Any:
    """A deep copy that leaves functions, and the objects in `shared`, the same objects."""
    memo = {id(item): item for item in shared}
    for code in _code_in(value, seen=dict(memo)):
        memo[id(code)] = code
    return copy.deepcopy(value, memo)


class Codec:
    """Packs and unpacks values, given the objects that both sides hold."""

    def __init__(self, shared: Mapping[str, Any] | None = None) -> None:
        """`shared` names objects that a value may refer to, and whose state is saved elsewhere."""
        self._objects: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        for name, item in (shared or {}).items():
            self._add(name, item)
        self.learn(_FACTORIES)

    def learn(self, value: Any) -> None:
        """Get to know the functions and classes in `value`. Namesakes, such as lambdas, are told apart by order."""
        for code in _code_in(value, seen={id(item): item for item in self._objects.values()}):
            if _identity(code) in self._names:
                continue
            name = _name_of(code)
            while name in self._objects:
                name += "'"
            self._add(name, code)

    def pack(self, value: Any, where: str) -> Any:
        """Raises `TypeError` at what `unpack` could not bring back. `where` names the value for that message."""
        if type(value) in _ATOMS or isinstance(value, Tensor):
            return value
        if _identity(value) in self._names:
            return (MARK, "shared", self._names[_identity(value)])
        if type(value) in _DICTS:
            return self._pack_dict(value, where)
        if type(value) in (list, tuple):
            items = [self.pack(item, f"{where}[{index}]") for index, item in enumerate(value)]
            if _is_packed(value):  # by another codec, which must get it back as it is
                return (MARK, "tuple", tuple(items))
            return type(value)(items)
        return self._pack_object(value, where)

    def unpack(self, value: Any) -> Any:
        """Raises `ValueError` at a function or a class that is not known here."""
        if type(value) in _DICTS:
            result = _emptied(value)
            for key, item in value.items():
                result[self.unpack(key)] = self.unpack(item)
            return result
        if _is_packed(value):
            return self._unpack_object(value[1], value[2])
        if type(value) in (list, tuple):
            return type(value)(map(self.unpack, value))
        return value

    def _add(self, name: str, item: Any) -> None:
        self._objects[name] = item
        self._names[_identity(item)] = name

    def _pack_dict(self, value: dict[Any, Any], where: str) -> dict[Any, Any]:
        result = _emptied(value)
        for key, item in value.items():
            if isinstance(key, Tensor):
                raise TypeError(f"{where} has a tensor as a key, and a loaded one would be another: use its name")
            result[self.pack(key, f"a key of {where}")] = self.pack(item, f"{where}[{key!r}]")
        return result

    def _pack_object(self, value: Any, where: str) -> Any:
        if _is_code(value):
            raise TypeError(
                f"{where} needs {_name_of(value)}, which was not there from the start and would be missing at a load: "
                "set it in the constructor, or keep plain data there"
            )
        if _loads_as_it_is(value):
            return value
        taken_apart = take_apart(value)
        if taken_apart is None:
            raise TypeError(
                f"{where} is a {type(value).__qualname__}, which could not be loaded with weights_only=True: "
                "keep its state as tensors and plain data, or pass its class to torch.serialization.add_safe_globals"
            )
        kind, pieces = taken_apart
        return (MARK, kind, tuple(self.pack(piece, where) for piece in pieces))

    def _unpack_object(self, kind: str, pieces: Any) -> Any:
        if kind == "shared":
            if pieces not in self._objects:
                raise ValueError(
                    f"the checkpoint refers to {pieces}, and nothing here does: build this as the saved one was built"
                )
            return self._objects[pieces]
        unpacked = tuple(map(self.unpack, pieces))
        if kind == "tuple":
            return unpacked
        return put_together(kind, unpacked)


def _is_packed(value: Any) -> bool:
    return type(value) is tuple and len(value) == 3 and type(value[0]) is str and value[0] == MARK


def _emptied(value: dict[Any, Any]) -> dict[Any, Any]:
    """Of the same type, and with the attribute in which a module's `state_dict()` keeps its versions."""
    result = copy.copy(value)
    result.clear()
    return result


def _is_code(value: Any) -> bool:
    if isinstance(value, _CODE):
        return True
    # Such as a NumPy ufunc. A callable with attributes is data, since those may change.
    return callable(value) and not isinstance(value, nn.Module) and take_apart(value) is None


def _code_in(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if type(value) in _ATOMS or id(value) in seen:
        return
    seen[id(value)] = value
    if _is_code(value):
        yield value
        return
    for item in _contents(value):
        yield from _code_in(item, seen)


def _contents(value: Any) -> Iterable[Any]:
    if type(value) in _DICTS:
        return [*value.keys(), *value.values()]
    if type(value) in (list, tuple):
        return value
    taken_apart = take_apart(value)
    if taken_apart is None:
        return ()
    return taken_apart[1]


def _identity(value: Any) -> Any:
    if isinstance(value, types.MethodType):  # each lookup of a method makes a new object
        return id(value.__self__), id(value.__func__)
    return id(value)


def _name_of(code: Any) -> str:
    """Without its module, which is `__main__` in one run and need not be in the next."""
    if isinstance(code, functools.partial):
        return f"partial({_name_of(code.func)})"
    return getattr(code, "__name__", type(code).__name__)


def _loads_as_it_is(value: Any) -> bool:
    if type(value) is set:
        return are_atoms(value)
    if type(value) is bytes:
        return len(value) > 0  # the empty one is pickled as a call that the loader refuses
    return any(entry is type(value) for entry in torch.serialization.get_safe_globals())
