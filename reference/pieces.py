"""How each supported type is taken apart into simpler values, and put together again. `portable.py` uses it."""

import copyreg
import enum
import pathlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Pieces = tuple[Any, ...]


def _fraction(numerator: str, denominator: str) -> Fraction:
    """From text, since an exact schedule soon has longer numbers than the loader takes."""
    return Fraction(int(numerator, 16), int(denominator, 16))


# For each type: what its pieces are, and what makes a value of them.
_STANDARD: dict[type, tuple[Callable[[Any], Pieces], Callable[..., Any]]] = {
    bytes: (lambda value: (value.hex(),), bytes.fromhex),
    bytearray: (lambda value: (value.hex(),), bytearray.fromhex),
    set: (lambda value: (tuple(value),), set),
    frozenset: (lambda value: (tuple(value),), frozenset),
    range: (lambda value: (value.start, value.stop, value.step), range),
    slice: (lambda value: (value.start, value.stop, value.step), slice),
    deque: (lambda value: (list(value), value.maxlen), deque),
    defaultdict: (lambda value: (value.default_factory, dict(value)), defaultdict),
    Fraction: (lambda value: (hex(value.numerator), hex(value.denominator)), _fraction),
    Decimal: (lambda value: (str(value),), Decimal),
    SimpleNamespace: (lambda value: (dict(vars(value)),), lambda attributes: SimpleNamespace(**attributes)),
    type(pathlib.Path()): (lambda value: (str(value),), pathlib.Path),
}


def take_apart(value: Any) -> tuple[str, Pieces] | None:
    """The kind of a value and its pieces, or None if it is of no supported kind."""
    kind = type(value)
    if kind in _STANDARD:
        split, _ = _STANDARD[kind]
        return kind.__name__, split(value)
    numpy = sys.modules.get("numpy")  # without the module there are no such values
    if numpy is not None and isinstance(value, numpy.generic | numpy.ndarray):
        return _take_numpy_apart(numpy, value)
    if isinstance(value, enum.Enum):
        return "enum", (kind, value.value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", (kind, tuple(value))
    attributes = _all_of_its_state(value)
    if attributes is not None:
        return "object", (kind, attributes)
    return None


def put_together(kind: str, pieces: Pieces) -> Any:
    if kind not in _BUILDERS:
        raise ValueError(f"the checkpoint holds a value of the unknown kind {kind!r}: load it with a later release")
    return _BUILDERS[kind](*pieces)


def _take_numpy_apart(numpy: Any, value: Any) -> tuple[str, Pieces] | None:
    if value.dtype.kind not in "biufcmMSU":  # Python objects, or records
        return None
    if isinstance(value, numpy.generic):
        return "numpy scalar", (value.dtype.str, value.tobytes().hex())
    if type(value) is not numpy.ndarray:  # a masked array would lose its mask
        return None
    order = "F" if value.flags.f_contiguous else "C"
    content = numpy.frombuffer(value.tobytes(order), numpy.uint8).copy()
    return "numpy array", (value.dtype.str, value.shape, order, torch.from_numpy(content))


def _all_of_its_state(value: Any) -> dict[str, Any] | None:
    """The attributes of an object that pickle would rebuild from those alone."""
    if isinstance(value, Tensor) or hasattr(type(value), "__setstate__"):
        return None
    try:
        builder, arguments, attributes, items, pairs = value.__reduce_ex__(2)
    except Exception:  # it cannot be pickled, or is pickled in a way of its own
        return None
    if builder is not vars(copyreg)["__newobj__"] or len(arguments) != 1 or items is not None or pairs is not None:
        return None
    if attributes is None:
        return {}
    if isinstance(attributes, dict):
        return dict(attributes)
    return None


def _numpy_scalar(dtype: str, content: str) -> Any:
    import numpy

    return numpy.ndarray((), _dtype_of_plain_bytes(dtype), bytes.fromhex(content))[()]


def _numpy_array(dtype: str, shape: tuple[int, ...], order: Any, content: Tensor) -> Any:
    import numpy

    return numpy.ndarray(shape, _dtype_of_plain_bytes(dtype), bytearray(content.cpu().numpy()), order=order)


def _dtype_of_plain_bytes(name: str) -> Any:
    import numpy

    dtype = numpy.dtype(name)
    if dtype.hasobject:  # the bytes of the file would be taken for pointers
        raise ValueError(f"the checkpoint holds NumPy data of dtype {name!r}, which no save writes: use another file")
    return dtype


def _enum_member(kind: Any, value: Any) -> Any:
    if not isinstance(kind, enum.EnumMeta):  # or the file could have any known function called
        raise ValueError(f"the checkpoint takes {kind!r} for an Enum: build this as the saved one was built")
    return kind(value)


def _object(kind: type, attributes: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    for name, item in attributes.items():
        vars(value)[name] = item
    return value


_BUILDERS: dict[str, Callable[..., Any]] = {kind.__name__: join for kind, (_, join) in _STANDARD.items()}
_BUILDERS |= {
    "numpy scalar": _numpy_scalar,
    "numpy array": _numpy_array,
    "enum": _enum_member,
    "namedtuple": tuple.__new__,
    "object": _object,
}
