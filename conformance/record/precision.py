"""Learns from the operators that run whether any of them computes in 16 bits. It is slow, and used only on demand."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from conformance._torch_private import TorchDispatchMode, tree_leaves

from .records import Precision, coarsest

_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


class PrecisionWatch(TorchDispatchMode):
    """`phase()` names the field of `Precision` that an operator counts for, or is None outside an update."""

    supports_higher_order_operators = True

    def __init__(self, phase: Callable[[], str | None]) -> None:
        super().__init__()
        self._phase = phase
        self._seen = Precision()

    @property
    def precision(self) -> Precision:
        """The backward of an operator has its precision too."""
        return replace(self._seen, gradient=coarsest(self._seen.forward, self._seen.gradient))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.dtype in _HALVES and leaf.numel() > 1:
                phase = self._phase()
                if phase is not None:
                    self._seen |= Precision(**{phase: _HALVES[leaf.dtype]})
        return result
