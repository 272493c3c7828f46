"""Follows tensors through the script, to learn which batches and which noise a backward really reaches.

Scripts fetch batches ahead, pass over some, and evaluate on others. So each tensor carries the marks of what it was
computed from. Where a marked tensor first meets the graph, a hook reports the marks once a gradient arrives.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from conformance.record import measuring
from conformance.record.hooks import users_line
from conformance.record.records import Observation

_LIKE = (torch.randn_like, torch.rand_like, torch.randint_like)
_NOISE = (torch.randn, torch.rand, torch.randn_like, torch.rand_like, torch.normal, Tensor.normal_, Tensor.uniform_)
_SUMS = {"add", "add_", "sub", "sub_", "lerp", "lerp_", "addcmul", "addcmul_"}
_SUMS |= {"__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__"}
_MOST_MARKS = 256  # a running statistic gathers those of all batches


class Listener(Protocol):
    def is_followed(self) -> bool: ...
    def reached(self, marks: Iterable[Any]) -> None: ...
    def measuring(self) -> Any: ...


class DataFlow(TorchFunctionMode):
    """`call(function, args, kwargs)` runs each operator, and may send it to another device."""

    def __init__(self, listener: Listener, call: Callable[..., Any], watches_noise: bool) -> None:
        super().__init__()
        self._listener, self._call, self._watches_noise = listener, call, watches_noise
        self._marks = WeakIdKeyDictionary()
        self._noise = WeakIdKeyDictionary()  # the digest of the draw that a tensor is a function of
        self.is_drawing_like = False

    def mark(self, tensors: Iterable[Tensor], mark: Any) -> None:
        for tensor in tensors:
            self._marks[tensor] = frozenset([mark])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_drawing_like = function in _LIKE
        try:
            result = self._call(function, args, kwargs or {})
        finally:
            self.is_drawing_like = False
        outputs = _tensors([args[0] if function is Tensor.__setitem__ else result])
        if outputs and self._listener.is_followed() and not torch.compiler.is_compiling():
            self._follow(function, _tensors([*args, *(kwargs or {}).values()]), outputs)
        return result

    def _follow(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        marks: set[Any] = set()
        for tensor in inputs:
            marks.update(self._marks.get(tensor, ()))
        if self._watches_noise:
            marks.update(self._follow_noise(function, inputs, outputs[0]))
        if not marks or len(marks) > _MOST_MARKS:
            return
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(lambda _: self._listener.reached(marks))
            elif output.ndim:
                self._marks[output] = marks

    def _follow_noise(self, function: Any, inputs: list[Tensor], output: Tensor) -> list[Observation]:
        """Noise stays noise while it is scaled. A comparison makes a mask of it, and a sum adds it to something."""
        if not output.is_floating_point() or output.ndim < 2 or output.numel() <= len(output):
            return []
        if function in _NOISE:
            with self._listener.measuring():
                self._noise[output] = measuring.digest(output) if measuring.has_values(output) else b""
            return []
        alike = [tensor for tensor in inputs if tensor.numel() == output.numel()]
        noises = [tensor for tensor in alike if tensor in self._noise]
        if not noises:
            return []
        # Data may be drawn at random too, and is then the first term.
        others = [tensor for tensor in alike if tensor is not noises[-1]]
        if getattr(function, "__name__", "") not in _SUMS or not others:
            self._noise[output] = self._noise[noises[-1]]
            return []
        with self._listener.measuring():
            observation = Observation(self._noise[noises[-1]], measuring.digest(others[0]), users_line())
        self._noise.pop(output, None)
        return [observation]


def _tensors(values: list[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
