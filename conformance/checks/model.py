"""Checks that a user's model trains under their data-parallel wrapper as it does under plain DDP."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import CannotRun, Mismatch, RankFailed, UsageError
from .workers import Result, Workers, describe, require_count

if TYPE_CHECKING:
    from torch import Tensor, nn

    from .model_judge import ModelJudge


def check_model(
    build_model: Callable[[], "nn.Module"],
    build_batch: Callable[[int, int], Any],
    loss: Callable[[Any, Any], "Tensor"],
    wrap: Callable[[Any], Any],
    world_size: int = 2,
    steps: int = 3,
    device: str = "cpu",
    *,
    ddp_options: Mapping[str, Any] | None = None,
    timeout: float = 120,
) -> None:
    """Assert that `wrap(build_model())` has plain DDP's weights, buffers and gradients, on each rank at each step.

    `build_batch(rank, step)` gives what `loss(model, batch)` turns into a scalar. `wrap` returns what is to be called,
    or None if it works in place. `ddp_options` go to the DDP that judges, and `timeout` is the seconds for one step.
    Raises `AssertionError` with the first step, rank and tensor that differ. If plain DDP cannot train the model,
    nothing is judged: that is a `UsageError`, or `CannotRun` after a hang or a crash.
    """
    __tracebackhide__ = True
    _require_functions(build_model=build_model, build_batch=build_batch, loss=loss, wrap=wrap)
    require_count("world_size", world_size, 2)
    require_count("steps", steps, 1)
    with Workers["ModelJudge"](world_size, device, timeout) as workers:
        workers.create(partial(_judge, build_model, build_batch, loss, wrap, dict(ddp_options or {})))
        _trusted(workers, "setting up", lambda judge: judge.build())
        _judged(workers, "wrapping the model", lambda judge: judge.wrap())
        doubts = []
        for step in range(1, steps + 1):
            doubts.append(_trusted(workers, f"step {step}", lambda judge: judge.step_ddp()))
            by_rank = _judged(workers, f"step {step}", lambda judge: judge.step_wrapped())
            # Causes before effects: one rank's wrong weights or buffers make the gradients of all ranks wrong.
            for differences in zip(*by_rank, strict=True):
                if ranks := [rank for rank, difference in enumerate(differences) if difference]:
                    lines = [f"step {step}, rank {ranks[0]}: {differences[ranks[0]]}"]
                    lines += [f"Other ranks that differ: {', '.join(map(str, ranks[1:])) or 'none'}."]
                    raise Mismatch("\n".join([*lines, doubts[-1] or "The one-process oracle agrees with DDP."]))
    if any(doubts):
        warnings.warn(next(filter(None, doubts)), stacklevel=2)


def _trusted(workers: "Workers[ModelJudge]", when: str, function: Callable[["ModelJudge"], Result]) -> Result:
    try:
        return workers.call(function)[0]
    except RankFailed as error:
        failure = error.failure
    kind = UsageError if failure.kind == "error" else CannotRun
    raise kind(f"plain DDP cannot train this model: {when}, rank {failure.rank}: {describe(failure)}")


def _judged(workers: "Workers[ModelJudge]", when: str, function: Callable[["ModelJudge"], Result]) -> list[Result]:
    __tracebackhide__ = True
    try:
        return workers.call(function)
    except RankFailed as error:
        failure = error.failure
    raise Mismatch(f"{when}, rank {failure.rank}: under the wrapper: {describe(failure)}")


def _require_functions(**functions: object) -> None:
    for name, function in functions.items():
        is_module = hasattr(function, "named_parameters") and not isinstance(function, type)
        if not callable(function) or (is_module and name == "build_model"):
            raise UsageError(f"{name} is a {type(function).__name__} object: pass a function")


def _judge(*arguments: Any) -> "ModelJudge":
    from .model_judge import ModelJudge  # torch is for the workers alone

    return ModelJudge(*arguments)
