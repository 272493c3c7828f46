"""The one place where checks read a replicated model: its weights and gradients, its structure and its class."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from conformance.compare import expect
from conformance.compare.gathering import whole


class ObservedParameter(NamedTuple):
    weight: Tensor
    gradient: Tensor | None


def observe(impl: Any, replicated: Any, model: nn.Module) -> dict[str, ObservedParameter]:
    """Copies of each parameter's whole weight and gradient, by the model's own names.

    Every rank calls this at the same point, so an implementation's own `observe(replicated, model)` may communicate.
    """
    if hasattr(impl, "observe"):
        live = impl.observe(replicated, model)
    else:
        live = {name: (param, param.grad) for name, param in model.named_parameters()}
    copies = {}
    for name, (weight, gradient) in live.items():
        if gradient is None:
            copies[name] = ObservedParameter(_copy(weight), None)
        else:
            copies[name] = ObservedParameter(_copy(weight), _copy(gradient))
    return copies


def _copy(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).clone()


def structure_of(model: nn.Module) -> dict[str, Any]:
    """The names and flags that `replicate` must leave as they are."""
    return {
        "state_dict keys": list(model.state_dict()),
        "parameters": [(name, param.requires_grad) for name, param in model.named_parameters()],
        "buffers": [name for name, _ in model.named_buffers()],
        "modules": [(name, module.training) for name, module in model.named_modules()],
    }


class OriginalModule:
    """Remembers a module's class and parameters from before `replicate`."""

    def __init__(self, module: nn.Module) -> None:
        self._class = type(module)
        self._class_attributes = dict(vars(self._class))
        self._parameters = list(module.parameters())

    def expect_same_class(self, module: nn.Module) -> None:
        """A subclass is allowed. A change to the class itself is not."""
        name = self._class.__name__
        expect.interface(isinstance(module, self._class), f"it is no longer a {name}")
        is_unchanged = dict(vars(self._class)) == self._class_attributes
        expect.interface(is_unchanged, f"it changed the class {name} for all instances")

    def expect_same_parameters(self, module: nn.Module) -> None:
        are_same_objects = list(map(id, module.parameters())) == list(map(id, self._parameters))
        expect.interface(are_same_objects, "it is no longer made of the same parameters")
