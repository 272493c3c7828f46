"""TorchRec's `KeyedOptimizerWrapper`, told to save its groups."""

from typing import Any

from ._optional import installed_by

with installed_by("pip install '.[torchrec]' && pip install --no-deps -r ci/no-deps.txt"):
    from torchrec.optim.keyed import KeyedOptimizerWrapper


def NamedOptimizer(
    named_parameters: Any, optimizer_class: Any, param_groups: Any = None, module: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """The wrapper has no use for `module`."""

    def build(params: Any) -> Any:
        return optimizer_class(params if param_groups is None else param_groups, *args, **kwargs)

    optimizer = KeyedOptimizerWrapper(dict(named_parameters), build)
    optimizer.save_param_groups(True)
    return optimizer
