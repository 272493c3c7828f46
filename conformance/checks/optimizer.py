"""Checks that saving an optimizer and resuming from it equals the uninterrupted run."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import CannotRun, RankFailed, UsageError
from .finding import Finding, verdict
from .workers import Workers, describe, require_count

if TYPE_CHECKING:
    from .optimizer_judge import OptimizerJudge

Target = str | Callable[..., Any]

DTYPES = ("float32", "bfloat16")
KNOWN_DTYPES = (*DTYPES, "float16", "float64")
STEPS = 20
TIMEOUT = 120.0


def check_optimizer(
    optimizer: Target,
    /,
    *,
    dtypes: Sequence[object] = DTYPES,
    steps: int = STEPS,
    device: str = "cpu",
    timeout: float = TIMEOUT,
    **options: Any,
) -> None:
    """Assert that an optimizer resumes exactly: the weights, and the state with its dtypes.

    `optimizer` is a class, `"MODULE:CLASS"`, or a function from parameter groups to an optimizer. It gets `options`.
    Raises `AssertionError` on a fault, `CannotRun` where it cannot be judged, and `UsageError` for bad arguments.
    """
    __tracebackhide__ = True
    with Workers["OptimizerJudge"](1, device, timeout) as workers:
        findings = list(examine(workers, optimizer, options, dtypes, steps))
    report = "\n".join([f"{name_of(optimizer)}: {verdict(findings)}", *map(str, findings)])
    if verdict(findings) != "passed":
        raise (AssertionError if verdict(findings) == "failed" else CannotRun)(report)
    if any(finding.lost for finding in findings):
        warnings.warn(report, stacklevel=2)


def examine(
    workers: "Workers[OptimizerJudge]",
    optimizer: Target,
    options: Mapping[str, Any],
    dtypes: Sequence[object] = DTYPES,
    steps: int = STEPS,
) -> Iterator[Finding]:
    """One finding for each dtype."""
    _require_target(optimizer)
    require_count("steps", steps, 4)
    for dtype in _dtype_names(dtypes):
        workers.create(partial(_judge, optimizer, dict(options), dtype, steps))
        try:
            (obstacle,) = workers.call(lambda judge: judge.rehearse())
        except RankFailed as error:
            obstacle = Finding(dtype, "incomplete", f"the uninterrupted run broke down: {describe(error.failure)}")
        try:
            yield obstacle or workers.call(lambda judge: judge.judge())[0]
        except RankFailed as error:
            reason = f"saving and resuming broke down: {describe(error.failure)}"
            yield Finding(dtype, "failed", reason, symptom=error.failure.kind)


def name_of(optimizer: Target) -> str:
    return optimizer if isinstance(optimizer, str) else getattr(optimizer, "__name__", repr(optimizer))


def _require_target(optimizer: object) -> None:
    if isinstance(optimizer, str):
        if not all(optimizer.rpartition(":")):
            raise UsageError(f"{optimizer!r} is not MODULE:CLASS, as torch.optim:AdamW or my_file.py:MyOptimizer")
    elif not callable(optimizer):
        raise UsageError(
            f"got a {type(optimizer).__name__} object: pass an optimizer class, or a function to build one"
        )


def _dtype_names(dtypes: Sequence[object]) -> list[str]:
    listed = dtypes if isinstance(dtypes, list | tuple) else [dtypes]
    names = list(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in listed))
    if not names or not set(names) <= set(KNOWN_DTYPES):
        raise UsageError(f"dtypes is {dtypes!r}: give one or more of {', '.join(KNOWN_DTYPES)}")
    return names


def _judge(optimizer: Target, options: dict[str, Any], dtype: str, steps: int) -> "OptimizerJudge":
    from .optimizer_judge import OptimizerJudge  # torch is for the worker alone

    return OptimizerJudge(optimizer, options, dtype, steps)
