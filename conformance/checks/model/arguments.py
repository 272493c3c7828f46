"""The arguments of `check_model`, as they are sent to the ranks. Importing this needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.errors import UsageError
from conformance.limits import require_count

_DTYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class ModelArguments:
    """`check_model` describes them. The dtypes are names, such as "bfloat16"."""

    build_model: Callable[[], Any]
    build_batch: Callable[[int, int], Any]
    loss: Callable[[Any, Any], Any]
    wrap: Callable[[Any], Any]
    steps: int
    device: str
    share_devices: bool
    ddp_options: dict[str, Any]
    timeout: float
    compute_dtype: str | None
    reduce_dtype: str | None
    backward: Callable[[Any, Any], object] | None
    gradient: Callable[[Any], Any] | None
    zero_grad: Callable[[Any], object] | None
    wrap_may_refuse: bool = False  # the user did not ask for this world size, so `wrap` need not support it

    def validate(self) -> None:
        # A module is callable too, and is easily passed in place of the function that builds it.
        if hasattr(self.build_model, "named_parameters") and not isinstance(self.build_model, type):
            raise _not_a_function("build_model", self.build_model)
        for name in ("build_model", "build_batch", "loss", "wrap"):
            function = getattr(self, name)
            if not callable(function):
                raise _not_a_function(name, function)
        for name in ("backward", "gradient", "zero_grad"):
            function = getattr(self, name)
            if function is not None and not callable(function):
                raise _not_a_function(name, function)
        require_count("steps", self.steps, 1)


def dtype_name(argument: str, dtype: object) -> str | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise UsageError(f"{argument} is {dtype}: give one of {', '.join(_DTYPES)}")
    return name


def _not_a_function(name: str, value: object) -> UsageError:
    return UsageError(f"{name} is a {type(value).__name__} object: pass a function")
