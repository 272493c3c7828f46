"""Checks that saving an optimizer and resuming from it equals the uninterrupted run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conformance.checks.finding import Finding, verdict
from conformance.checks.messages import printable_errors, warn
from conformance.errors import CannotRun, UsageError
from conformance.limits import require_count
from conformance.ranks import shared_launcher

from .job import Job, Settings, Target
from .judge import OptimizerJudge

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
) -> None:
    """Assert that an optimizer resumes exactly: the weights, and the state with its dtypes.

    `optimizer` is a class, `"MODULE:CLASS"`, or a function from parameter groups to an optimizer. It gets `options`.
    `settings` may hold `world_size`, `save_every` and `independent_groups`. It goes by position, so that these names
    stay free for the constructor.
    Raises `AssertionError` on a fault, `CannotRun` where it cannot be judged, and `UsageError` for bad arguments.
    """
    __tracebackhide__ = True
    with printable_errors():
        findings = list(examine(optimizer, options, dtypes, steps, device, timeout, settings))
        report = "\n".join([f"{name_of(optimizer)}: {verdict(findings)}", *map(str, findings)])
        if verdict(findings) != "passed":
            raise (AssertionError if verdict(findings) == "failed" else CannotRun)(report)
    if any(finding.lost or finding.remark for finding in findings):
        warn(report)


def examine(
    optimizer: Target,
    options: Mapping[str, Any],
    dtypes: Sequence[object] = DTYPES,
    steps: int = STEPS,
    device: str = "cpu",
    timeout: float = TIMEOUT,
    settings: Mapping[str, Any] | None = None,
) -> Iterator[Finding]:
    """One finding for each dtype."""
    _require_target(optimizer)
    parsed = Settings.parse({} if settings is None else settings)
    require_count("steps", steps, 4 * parsed.save_every)
    for dtype in _dtype_names(dtypes):
        # The launcher's folder goes when this process ends, however it does.
        with TemporaryDirectory(dir=shared_launcher().folder) as folder:
            job = Job(optimizer, dict(options), dtype, steps, parsed, Path(folder))
            yield OptimizerJudge(job, device, timeout).finding()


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
