"""Checks that saving an optimizer and resuming from it equals the uninterrupted run.

Each module imports only those that are listed below it. Those from `rank` to `loop` run in the workers.

judge    decides which runs to make, and what their differences mean
driver   makes those runs with the driver of `check_training`
rank     one rank of one run, and the comparisons of the optimizer's state
search   finds out how the optimizer must be driven
groups   sees whether each parameter group moves as it would alone
trainer  takes the steps of a run
loop     a small model and its training step
task     the arguments of the check, as plain data
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from conformance.checks.messages import printable_errors, warn
from conformance.errors import UsageError
from conformance.limits import require_count
from conformance.result import Result

from .judge import check_one_dtype
from .task import OptimizerSettings, OptimizerTask, Target

DTYPES = ("float32", "bfloat16")
KNOWN_DTYPES = (*DTYPES, "float16", "float64")
STEPS = 20
TIMEOUT = 120.0


def check_optimizer(
    optimizer: Target,
    settings: Mapping[str, Any] | None = None,
    /,
    *,
    dtypes: Sequence[object] = DTYPES,
    steps: int = STEPS,
    device: str = "cpu",
    timeout: float = TIMEOUT,
    **options: Any,
) -> Result:
    """Assert that an optimizer resumes exactly in a new process: the weights, and the state with its dtypes.

    The optimizer is built in worker processes, and trains a small model of the check's own.

    Args:
        optimizer: A class, `"MODULE:CLASS"`, or a function from parameter groups to an optimizer. If its first
            parameter is called `model`, it gets the module instead.
        settings: A dict, given by position so that its names stay free for the constructor. `world_size` runs it on so
            many ranks in a process group. `save_every` allows `state_dict()` only after each N-th step.
            `independent_groups` makes it a fault if a group does not move as it would alone.
        dtypes: Of the parameters, as dtypes or their names: float32, bfloat16, float16 or float64.
        steps: The length of a run. It is at least 4 times `save_every`.
        device: A device type.
        timeout: Seconds for one phase, such as a step, a load, or finding out how to drive the optimizer.
        **options: Keywords for the constructor.

    Returns:
        A result that passed, with one property for each dtype, such as "float32". Its notes name state that is lost
        without any effect within the run, and coupled groups. Each note is also given as a warning.

    Raises:
        AssertionError: If a resumed run differs, with the state that was not restored. Also if saving, loading or a
            later step raises, hangs or crashes. The error has the result as its `result`.
        CannotRun: If the optimizer does not train, two uninterrupted runs disagree, or its state has no effect on the
            weights. The error then has a `result` too. Also if the workers cannot be started.
        UsageError: If an argument is wrong, or the optimizer cannot be imported or built.

    Examples:
        >>> import torch
        >>> from torchcert import check_optimizer
        >>> print(check_optimizer(torch.optim.AdamW, dtypes=[torch.float32], steps=6, lr=0.01))
        float32 holds: resumed after step 1 or 3, it is exact up to step 6
          driven with two groups, a scheduler
    """
    __tracebackhide__ = True
    result = Result()
    with printable_errors():
        for of_dtype in check_each_dtype(optimizer, options, dtypes, steps, device, timeout, settings):
            result.properties |= of_dtype.properties
            result.notes += of_dtype.notes
        result.require_passed()
    for note in result.notes:
        warn(note)
    return result


def check_each_dtype(
    optimizer: Target,
    options: Mapping[str, Any],
    dtypes: Sequence[object] = DTYPES,
    steps: int = STEPS,
    device: str = "cpu",
    timeout: float = TIMEOUT,
    settings: Mapping[str, Any] | None = None,
) -> Iterator[Result]:
    """Yields each dtype's own result as soon as it is known, and raises for none of them."""
    _require_target(optimizer)
    parsed = OptimizerSettings.parse({} if settings is None else settings)
    require_count("steps", steps, 4 * parsed.save_every)
    for dtype in _dtype_names(dtypes):
        yield check_one_dtype(OptimizerTask(optimizer, dict(options), dtype, steps, parsed), device, timeout)


def _require_target(optimizer: object) -> None:
    if isinstance(optimizer, str):
        module, _, name = optimizer.rpartition(":")
        if not module or not name:
            raise UsageError(f"{optimizer!r} is not MODULE:CLASS, as torch.optim:AdamW or my_file.py:MyOptimizer")
    elif not callable(optimizer):
        raise UsageError(
            f"got a {type(optimizer).__name__} object: pass an optimizer class, or a function to build one"
        )


def _dtype_names(dtypes: Sequence[object]) -> list[str]:
    listed = dtypes if isinstance(dtypes, list | tuple) else [dtypes]
    names = [str(dtype).removeprefix("torch.") for dtype in listed]
    if not names or not set(names) <= set(KNOWN_DTYPES):
        raise UsageError(f"dtypes is {dtypes!r}: give one or more of {', '.join(KNOWN_DTYPES)}")
    return list(dict.fromkeys(names))
