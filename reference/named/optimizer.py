"""`NamedOptimizer`: the `torch.optim.Optimizer` protocol over a wrapped optimizer."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_private
from . import fsdp
from .checkpoint_shape import require_mapping
from .initial_state import create_missing_state
from .loading import load
from .names import Group, Names


class NamedOptimizer(Optimizer):
    """Wraps `optimizer_class(parameters or groups, *args, **kwargs)` and keys its checkpoints by parameter name.

    `state`, `param_groups` and `defaults` are the wrapped optimizer's own objects, so they cannot go stale.
    Pass the model as `module` if it is a `FullyShardedDataParallel`, whose parameters have lost the model's names.
    """

    def __init__(
        self,
        named_parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        optimizer_class: Callable[..., Optimizer],
        param_groups: Iterable[Group] | None = None,
        module: nn.Module | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # The base constructor is skipped: it would build a second set of groups and run global step hooks twice.
        names = Names(named_parameters)
        trained = list(names.first) if param_groups is None else names.checked_groups(param_groups, existing=[])
        self.__setstate__({"_names": names, "_wrapped": optimizer_class(trained, *args, **kwargs), "module": module})

    def __getstate__(self) -> dict[str, Any]:
        # As in torch.optim, hooks and a scheduler's patch of `step` stay behind.
        return {"_names": self._names, "_wrapped": self._wrapped, "module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._names: Names = state["_names"]
        self._wrapped: Optimizer = state["_wrapped"]
        self.module: nn.Module | None = state["module"]
        _torch_private.create_hook_tables(self)

    @property
    def named_parameters(self) -> dict[str, Tensor]:
        return self._names.parameters

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return self._wrapped.state

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self._wrapped.param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._wrapped.defaults

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step the wrapped optimizer, with a closure if one is given, and return what it returns."""
        args = (self, *args)  # hooks see the call as torch.optim shows it
        for hook in _torch_private.hooks(self, "step_pre"):
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        result = self._wrapped.step(*args[1:], **kwargs)
        for hook in _torch_private.hooks(self, "step_post"):
            hook(self, args, kwargs)
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wrapped.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Train further named parameters. A refused group changes nothing."""
        (group,) = self._names.checked_groups([param_group], existing=self.param_groups)
        self._wrapped.add_param_group(group)

    def init_state(self) -> None:
        """Create the state that the first step would, so that a checkpoint has something to load into.

        Weights, gradients and existing state stay as they are, except that a missing gradient becomes zeros.
        """
        create_missing_state(self._wrapped)

    def state_dict(self) -> dict[str, Any]:
        """State by name, and groups with their sorted names. State tensors are the live ones, not copies."""
        for hook in _torch_private.hooks(self, "state_dict_pre"):
            hook(self)
        checkpoint = fsdp.save(self.module, self._wrapped) if fsdp.manages(self.module) else self._by_name()
        return self._through_hooks("state_dict_post", checkpoint)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Write a checkpoint into the existing state, in place. All is validated before anything is written.

        What the checkpoint lacks is kept. What it holds for unknown names or groups draws a warning.
        """
        require_mapping("the checkpoint", state_dict)
        checkpoint = self._through_hooks("load_state_dict_pre", dict(state_dict))
        if fsdp.manages(self.module):
            checkpoint = fsdp.localise(self.module, self._wrapped, self._names, checkpoint)
        load(self._wrapped, self._names, checkpoint)
        for hook in _torch_private.hooks(self, "load_state_dict_post"):
            hook(self)

    def _by_name(self) -> dict[str, Any]:
        names = self._names.by_id
        try:
            states = {names[id(parameter)]: {**state} for parameter, state in self.state.items() if state}
        except KeyError:
            stray = next(key for key in self.state if id(key) not in names)
            raise ValueError(
                f"the wrapped optimizer keeps state under {stray!r}, which is no named parameter"
            ) from None
        return {"state": states, "param_groups": [self._saved(group) for group in self.param_groups]}

    def _saved(self, group: Group) -> Group:
        return copy.deepcopy({**group, "params": []}) | {"params": self._names.of(group)}

    def _through_hooks(self, kind: str, checkpoint: dict[str, Any]) -> dict[str, Any]:
        for hook in _torch_private.hooks(self, kind):
            replacement = hook(self, checkpoint)
            checkpoint = checkpoint if replacement is None else replacement
        return checkpoint
