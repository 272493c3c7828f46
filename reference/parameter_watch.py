"""Notices when a module's parameters are no longer those that DDP was built for.

DDP broadcasts the parameters once, and hooks the autograd node that accumulates the gradient of each trainable one. A
parameter that is added, replaced or unfrozen later has no hook. A cast or a move gives it a new node, even if it is
cast back. DDP then leaves its gradient local without a word, and the ranks drift apart.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge


class ParameterWatch:
    """Remembers parameters by identity, since a layer may rename one and keep its hook."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = dict(parameters)  # keeps their ids from being reused
        self._nodes: dict[int, Node | None] = {}
        for parameter in parameters.values():
            self._nodes[id(parameter)] = _accumulator(parameter)

    def unsynchronised(self, parameters: Mapping[str, Tensor]) -> str | None:
        """Describes the first of `parameters` that DDP has not broadcast, or would not reduce."""
        for name, parameter in parameters.items():
            if not isinstance(parameter, nn.Parameter):
                continue  # a stand-in, as from torch.func.functional_call
            if id(parameter) not in self._nodes:
                return f"{name!r} was added or replaced"
            if not parameter.requires_grad:
                continue
            node = self._nodes[id(parameter)]
            if node is None:
                return f"{name!r} was unfrozen"
            if node is not _accumulator(parameter):
                return f"{name!r} was cast or moved"
        return None

    def awaited_in_vain(self, parameters: Mapping[str, Tensor]) -> str | None:
        """Describes the first parameter whose gradient DDP expects, and which can no longer get one."""
        trainable = {id(parameter) for parameter in parameters.values() if parameter.requires_grad}
        for name, parameter in self._parameters.items():
            if self._nodes[id(parameter)] is None or id(parameter) in trainable:
                continue
            if name not in parameters or isinstance(parameters[name], nn.Parameter):
                return f"{name!r} was frozen or removed"
        return None


def _accumulator(parameter: Tensor) -> Node | None:
    if parameter.requires_grad:
        return get_gradient_edge(parameter).node
    return None
