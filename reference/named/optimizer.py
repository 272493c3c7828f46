"""`NamedOptimizer`: the `torch.optim.Optimizer` protocol over a wrapped optimizer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_private
from ..portable import copy_data
from . import fsdp, packing
from .checkpoint_shape import require_mapping
from .initial_state import create_missing_state
from .loading import load
from .names import Group, Names
from .own_state import refuse_state_of_its_own


class NamedOptimizer(Optimizer):
    """An optimizer whose checkpoints are keyed by parameter name, and not by position.

    It wraps `optimizer_class(parameters or groups, *args, **kwargs)` and steps exactly as that does. `state`,
    `param_groups` and `defaults` are the wrapped optimizer's own objects, so they cannot go stale.

    Args:
        named_parameters: Names and parameters, as a mapping or as pairs. A tied parameter may have several names.
        optimizer_class: A `torch.optim` class, or a function that builds an optimizer.
        param_groups: Groups as for `torch.optim`, with tensors in `params`. None trains all named parameters.
        module: The model, if it is a `FullyShardedDataParallel`, whose parameters have lost the model's names.
        *args: Passed on to `optimizer_class`.
        **kwargs: Passed on to `optimizer_class`.

    Raises:
        AssertionError: If a group is no dict, or has no `params`.
        TypeError: If something else than a tensor is given as a parameter.
        ValueError: If two parameters have one name, a parameter has no name or is in two groups, or `params` is a
            generator that has been used up.

    Examples:
        >>> import torch, reference
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = reference.NamedOptimizer(model.named_parameters(), torch.optim.Adam, lr=0.1)
        >>> model(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> sorted(optimizer.state_dict()["state"])
        ['bias', 'weight']
        >>> resumed = reference.NamedOptimizer(model.named_parameters(), torch.optim.Adam)
        >>> resumed.init_state()
        >>> resumed.load_state_dict(optimizer.state_dict())
        >>> resumed.param_groups[0]["lr"]
        0.1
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
        trained: list[Any] = list(names.first)
        if param_groups is not None:
            trained = names.checked_groups(param_groups, existing=[])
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
        """Every name that was given, with its parameter."""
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
        """Step the wrapped optimizer.

        Args:
            *args: Passed on, such as a closure.
            **kwargs: Passed on.

        Returns:
            What the wrapped optimizer returns, which is usually the closure's value.
        """
        args = (self, *args)  # hooks see the call as torch.optim shows it
        for hook in _torch_private.hooks(self, "step_pre"):
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        result = self._wrapped.step(*args[1:], **kwargs)
        for hook in _torch_private.hooks(self, "step_post"):
            hook(self, args, kwargs)
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of the trained parameters, or with `set_to_none=False` fill them with zeros."""
        self._wrapped.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Train further named parameters.

        Args:
            param_group: A group as for the constructor, which also lists the errors. A refused one changes nothing.
        """
        (group,) = self._names.checked_groups([param_group], existing=self.param_groups)
        self._wrapped.add_param_group(group)

    def init_state(self) -> None:
        """Create the state that the first step would, so that a checkpoint has something to load into.

        Weights, gradients and existing state stay as they are, except that a missing gradient becomes zeros.
        """
        create_missing_state(self._wrapped)

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint that `torch.load(weights_only=True)` can read back.

        Returns:
            `state` by name, and `param_groups` with their sorted names. State tensors are the live ones, not copies.

        Raises:
            TypeError: If an option or the state holds an object that could not be restored.
            ValueError: If the wrapped optimizer has state that belongs to no named parameter or group.
        """
        for hook in _torch_private.hooks(self, "state_dict_pre"):
            hook(self)
        refuse_state_of_its_own(self._wrapped)
        checkpoint = packing.pack(self._by_name(), self._wrapped, self._names)
        return self._through_hooks("state_dict_post", checkpoint)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Write a checkpoint into the existing state, in place. All is validated before anything is written.

        Args:
            state_dict: What `state_dict()` returned. What it lacks is kept. What it holds for unknown names or groups
                draws a warning.

        Raises:
            AssertionError: If it has something else where the state here has a tensor.
            TypeError: If it is not laid out as a checkpoint.
            ValueError: If there is no state to load into, or if keys, shapes, shards or functions differ.
        """
        require_mapping("the checkpoint", state_dict)
        checkpoint = self._through_hooks("load_state_dict_pre", dict(state_dict))
        if fsdp.manages(self.module):
            checkpoint = fsdp.localise(self.module, self._wrapped, self._names, checkpoint)
        load(self._wrapped, self._names, checkpoint)
        for hook in _torch_private.hooks(self, "load_state_dict_post"):
            hook(self)

    def _by_name(self) -> dict[str, Any]:
        if fsdp.manages(self.module):
            return fsdp.save(self.module, self._wrapped)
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
        saved = copy_data({**group, "params": []})
        saved["params"] = self._names.of(group)
        return saved

    def _through_hooks(self, kind: str, checkpoint: dict[str, Any]) -> dict[str, Any]:
        for hook in _torch_private.hooks(self, kind):
            replacement = hook(self, checkpoint)
            if replacement is not None:
                checkpoint = replacement
        return checkpoint


def internals(optimizer: NamedOptimizer) -> tuple[Optimizer, Names]:
    """The wrapped optimizer and the names, for the trainer's checkpoint."""
    return optimizer._wrapped, optimizer._names
