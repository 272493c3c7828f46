"""The assertions of a check. Each failure names what was looked at, what was expected and what was found."""

import copy
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch_private import ShardedTensor
from ..errors import Mismatch

_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 120
_brief.maxlist = _brief.maxdict = 16


def that(holds: object, message: str) -> None:
    if not holds:
        raise Mismatch(message)


def refusal(what: str, call: Callable[[], object], *named: type[Exception]) -> None:
    """`call` must raise a type that the clause names, or `ValueError` or `TypeError`."""
    that(refused(what, call, *named), f"{what} was accepted, and must be refused")


def refused(what: str, call: Callable[[], object], *named: type[Exception]) -> bool:
    """Whether `call` refuses. Any other exception is an accident, and fails the check."""
    allowed: tuple[type[Exception], ...] = tuple(dict.fromkeys((*named, ValueError, TypeError)))
    try:
        call()
    except allowed:
        return True
    except Exception as error:
        types = " or ".join(kind.__name__ for kind in allowed)
        raise Mismatch(f"{what} raised {type(error).__name__} ({error}), and a refusal is a {types}") from error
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
    """Equal to the last bit, and of the same types and dtypes, through any nesting."""
    if isinstance(expected, ShardedTensor | DTensor) or isinstance(actual, ShardedTensor | DTensor):
        same(what, snapshot(actual), snapshot(expected))
    elif isinstance(expected, Tensor) and isinstance(actual, Tensor):
        _same_tensor(what, actual, expected)
    elif isinstance(expected, Mapping) and isinstance(actual, Mapping):
        if actual.keys() != expected.keys():
            raise _differs(f"the keys of {what}", list(actual), list(expected))
        for key, item in expected.items():
            same(f"{what}[{key!r}]", actual[key], item)
    elif type(actual) is not type(expected):
        raise _differs(what, actual, expected, f" (a {type(actual).__name__} for a {type(expected).__name__})")
    elif isinstance(expected, list | tuple) and len(actual) == len(expected):
        for index, item in enumerate(expected):
            same(f"{what}[{index}]", actual[index], item)
    elif isinstance(expected, list | tuple) or (actual != expected and not (actual != actual and expected != expected)):
        raise _differs(what, actual, expected)


def _differs(what: str, actual: object, expected: object, remark: str = "") -> Mismatch:
    return Mismatch(f"{what}: expected {_brief.repr(expected)}, got {_brief.repr(actual)}{remark}")


def _same_form(what: str, actual: Tensor, expected: Tensor) -> None:
    for trait in ("shape", "dtype", "layout"):
        if getattr(actual, trait) != getattr(expected, trait):
            raise _differs(f"the {trait} of {what}", getattr(actual, trait), getattr(expected, trait))


def _same_tensor(what: str, actual: Tensor, expected: Tensor) -> None:
    _same_form(what, actual, expected)
    actual, expected = actual.detach().to_dense(), expected.detach().to_dense().to(actual.device)
    if not torch.equal(actual, expected):
        wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            raise _differs(f"{what}{_at(index)}", actual[index].item(), expected[index].item())


def _at(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" if index else ""


def widen(tensor: Tensor) -> Tensor:
    """Dense, real and in float64."""
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).to(torch.float64, copy=True)


class Closeness:
    """Compares tensors step by step within tolerances, and reports the first that diverges with the whole course."""

    def __init__(self) -> None:
        self._worst: dict[int, tuple[float, float, float]] = {}
        self._first: tuple[int, str, int] | None = None
        self._phase = 0

    def add(self, step: int, what: str, actual: Tensor | None, expected: Tensor | None, tolerance: Any) -> None:
        """One tensor at one step."""
        try:
            if actual is None or expected is None or not (expected.is_floating_point() or expected.is_complex()):
                return same(what, actual, expected)
            _same_form(what, actual, expected)
        except Mismatch as mismatch:
            return self._diverged(step, str(mismatch))
        if actual.is_sparse or not torch.equal(actual, expected):
            self.add_course(what, widen(actual)[None], widen(expected)[None], tolerance, first_step=step)

    def add_course(self, what: str, actual: Tensor, expected: Tensor, tolerance: Any, first_step: int = 1) -> None:
        """Widened tensors whose first dimension is the step. An infinite tolerance accepts anything, even NaN."""
        if expected.numel() == 0:
            return
        tolerance = torch.as_tensor(tolerance, dtype=torch.float64, device=expected.device).expand_as(expected)
        error = (actual - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        error = error.masked_fill(tolerance.isposinf() | ~(actual.isfinite() | expected.isfinite()), 0)
        tolerance = tolerance.nan_to_num(nan=0.0, posinf=math.inf)
        excess, where = (error / tolerance).nan_to_num(nan=0.0).reshape(len(expected), -1).max(dim=1, keepdim=True)
        columns = (excess, *(values.reshape(len(expected), -1).gather(1, where) for values in (error, tolerance)))
        for offset, row in enumerate(torch.cat(columns, dim=1).tolist()):
            step = first_step + offset
            self._worst[step] = max(self._worst.get(step, (-1.0, 0.0, 0.0)), tuple(row))
            if row[0] > 1 and (self._first is None or step < self._first[0]):
                index = tuple(int(at) for at in torch.unravel_index(where[offset, 0], expected.shape[1:]))
                found = _differs(f"{what}{_at(index)}", actual[offset][index].item(), expected[offset][index].item())
                self._diverged(step, f"{found} (off by {row[1]:.3g}, tolerance {row[2]:.3g})")

    def next_phase(self) -> None:
        """What is added from now on happened later within its step."""
        self._phase += 1

    def _diverged(self, step: int, message: str) -> None:
        if self._first is None or step < self._first[0]:
            self._first = (step, message, self._phase)

    def conclude(self) -> None:
        if self._first is not None:
            steps = range(1, max(self._worst, default=0) + 1)
            course = [self._worst.get(step, (0.0, 0.0, 0.0))[1:] for step in steps]
            raise Mismatch(f"step {self._first[0]}: {self._first[1]}", course, (self._first[0], self._first[2]))
