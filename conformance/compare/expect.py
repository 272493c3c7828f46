"""The assertions of a check. Each failure names what was looked at, what was expected and what was found."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from conformance import causes
from conformance.causes import Cause
from conformance.errors import Mismatch, is_worded_assert

from . import tally
from .difference import DISTRIBUTED_TENSORS, first_difference, local_contents


def that(holds: object, message: str, cause: Cause = causes.WRONG_VALUE) -> None:
    tally.compared()
    if not holds:
        raise Mismatch(message, cause=cause)


def interface(holds: object, message: str) -> None:
    """As `that`, for a requirement on the interface rather than on a value."""
    that(holds, message, causes.OTHER_INTERFACE)


def refusal(
    what: str, call: Callable[[], object], *named: type[Exception], cause: Cause = causes.ACCEPTED_ARGUMENT
) -> None:
    """`call` must raise a type that the clause names, or `ValueError` or `TypeError`.

    Where the clause names none, an `assert` with a message will do too.
    """
    that(refused(what, call, *named), f"{what} was accepted, and must be refused", cause)


def refused(what: str, call: Callable[[], object], *named: type[Exception]) -> bool:
    """Whether `call` refuses. Any other exception is a bug in the implementation, and fails the check."""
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
    if isinstance(value, DISTRIBUTED_TENSORS):
        return snapshot(local_contents(value))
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
    difference = first_difference(what, actual, expected)
    if difference is not None:
        raise Mismatch(str(difference))
