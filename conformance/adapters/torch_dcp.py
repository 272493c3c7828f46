"""A plain optimizer, saved and loaded by name through `torch.distributed.checkpoint.state_dict`."""

from typing import Any

from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.optim import Optimizer

from .._torch_private import hold_parameters


class NamedOptimizer(Optimizer):
    """Everything but saving and loading is the plain optimizer's."""

    def __init__(
        self,
        named_parameters: Any,
        optimizer_class: Any,
        param_groups: Any = None,
        module: nn.Module | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.model = _model_of(dict(named_parameters)) if module is None else module
        self.plain = optimizer_class(self.model.parameters() if param_groups is None else param_groups, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "plain"), name)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "plain": self.plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def step(self, closure: Any = None) -> Any:
        return self.plain.step(closure=closure)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.plain.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return get_optimizer_state_dict(self.model, self.plain, options=self._options())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        set_optimizer_state_dict(self.model, self.plain, state_dict, options=self._options())

    def init_state(self) -> None:
        """Asking for the state is the public way to have it created."""
        self.state_dict()

    def _options(self) -> StateDictOptions:
        """`strict` would refuse every checkpoint in which a trainable parameter has no state."""
        full = (
            isinstance(self.model, FullyShardedDataParallel)
            and FullyShardedDataParallel.get_state_dict_type(self.model).state_dict_type
            is StateDictType.FULL_STATE_DICT
        )
        return StateDictOptions(full_state_dict=full, strict=False)


def _model_of(parameters: dict[str, nn.Parameter]) -> nn.Module:
    """The two functions take names from a model, and follow each dotted name through its attributes.

    Not every set of names makes a tree, so this model is flat, and each part of a path leads back to it.
    """
    model = nn.Module()
    hold_parameters(model, parameters)
    vars(model).update({part: model for name in parameters if "." in name for part in name.split(".")})
    return model
