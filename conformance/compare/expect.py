"""The assertions of a check. Each failure names what was looked at, what was expected and what was found."""

import copy
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance import causes
from conformance._torch_private import ShardedTensor
from conformance.causes import Cause
from conformance.errors import Mismatch, is_worded_assert

from . import tally

_PLAIN, _DISTRIBUTED = (Tensor, torch.nn.Parameter), (ShardedTensor, DTensor)

_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 120
_brief.maxlist = _brief.maxdict = 16


def that(holds: object, message: str, cause: Cause = causes.WRONG_VALUE) -> None:
    tally.compared()
    if not holds:
        raise Mismatch(message, cause=cause)


def interface(holds: object, message: str) -> None:
    """As `that`, for the form in which something is offered."""
    that(holds, message, causes.OTHER_INTERFACE)


def refusal(
    what: str, call: Callable[[], object], *named: type[Exception], cause: Cause = causes.ACCEPTED_ARGUMENT
) -> None:
    """`call` must raise a type that the clause names, or `ValueError` or `TypeError`.

    Where the clause names none, an `assert` with a message will do too.
    """
    that(refused(what, call, *named), f"{what} was accepted, and must be refused", cause)


def refused(what: str, call: Callable[[], object], *named: type[Exception]) -> bool:
    """Whether `call` refuses. Any other exception is an accident, and fails the check."""
    tally.compared()
    allowed: tuple[type[Exception], ...] = tuple(dict.fromkeys((*named, ValueError, TypeError)))
    try:
        call()
    except Mismatch:
        raise  # an AssertionError, but the suite's own
    except allowed:
        return True
    except Exception as error:
        if is_worded_assert(error) and not named:
            return True
        types = " or ".join(kind.__name__ for kind in allowed)
        message = f"{what} raised {type(error).__name__} ({error}), and a refusal is a {types}"
        raise Mismatch(message, cause=causes.refusal_by(error)) from error
    return False


def snapshot(value: Any) -> Any:
    """A deep copy that can be compared later. Of a distributed tensor, it keeps the layout and the local numbers."""
    if isinstance(value, ShardedTensor):
        return {f"shard at {shard.metadata.shard_offsets}": shard.tensor.clone() for shard in value.local_shards()}
    if isinstance(value, DTensor):
        layout = f"{value.placements} over {value.device_mesh.mesh.tolist()}"
        return {"placements": layout, "local": value.to_local().detach().clone()}
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(snapshot(item) for item in value)
    return copy.deepcopy(value)


def same(what: str, actual: Any, expected: Any) -> None:
    """Equal to the last bit, and of the same types, dtypes and devices, through any nesting."""
    tally.compared()
    if type(expected) in _PLAIN and type(actual) in _PLAIN:  # by far the commonest, and `isinstance` is slow on them
        _same_tensor(what, actual, expected)
    elif isinstance(expected, _DISTRIBUTED) or isinstance(actual, _DISTRIBUTED):
        same(what, snapshot(actual), snapshot(expected))
    elif isinstance(expected, Tensor) and isinstance(actual, Tensor):
        _same_tensor(what, actual, expected)
    elif isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if actual.keys() != expected.keys():
            raise differs(f"the keys of {what}", list(actual), list(expected))
        for key, item in expected.items():
            same(f"{what}[{key!r}]", actual[key], item)
    elif type(actual) is not type(expected):
        raise differs(what, actual, expected, f" ({type(actual).__name__} in place of {type(expected).__name__})")
    elif isinstance(expected, list | tuple) and len(actual) == len(expected):
        for index, item in enumerate(expected):
            same(f"{what}[{index}]", actual[index], item)
    elif isinstance(expected, list | tuple) or (actual != expected and not (actual != actual and expected != expected)):
        raise differs(what, actual, expected)


def differs(what: str, actual: object, expected: object, remark: str = "") -> Mismatch:
    return Mismatch(f"{what}: expected {_brief.repr(expected)}, got {_brief.repr(actual)}{remark}")


def same_form(what: str, actual: Tensor, expected: Tensor) -> None:
    tally.compared()
    for trait in ("shape", "dtype", "layout", "device"):
        if getattr(actual, trait) != getattr(expected, trait):
            raise differs(f"the {trait} of {what}", getattr(actual, trait), getattr(expected, trait))


def _same_tensor(what: str, actual: Tensor, expected: Tensor) -> None:
    same_form(what, actual, expected)
    if expected.layout != torch.strided:
        actual, expected = actual.detach().to_dense(), expected.detach().to_dense()
    if not torch.equal(actual, expected):
        wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            raise differs(f"{what}{at_index(index)}", actual[index].item(), expected[index].item())


def at_index(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" if index else ""
