"""Checks a user's whole training loop, as a closed box: batches go in, and weights come out."""

import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from conformance import limits
from conformance.checks.messages import printable_errors, warn
from conformance.errors import CannotRun, Mismatch, UsageError
from conformance.ranks import shared_launcher

from .layout import Layout, Setup

PROPERTIES = ("split", "ranks", "resume", "reshard")
_MOST_STEPS = 1000
_MOST_MICRO_BATCHES = 64


def check_training(
    build: Callable[[Setup], Any],
    batch: Callable[[int], Any],
    *,
    plain: Callable[[Setup], Any] | None = None,
    steps: int = 6,
    world_sizes: Iterable[int] = (2, 3),
    micro_batches: Iterable[int] = (1, 2),
    only: Iterable[str] | None = None,
    device: str = "cpu",
    share_devices: bool = False,
    timeout: float = 120,
) -> None:
    """Assert that a training loop gives the same weights however it is shared out, and when it is resumed.

    `build(setup)` returns an object with `step(batches)`, `weights()` and perhaps `save(folder)` and `load(folder)`.
    `batch(step)` is the whole batch of a step, which is cut by rows. The baseline is `plain`, or else `build`, on one
    rank with one micro-batch. `only` picks from split, ranks, resume and reshard. `timeout` is seconds for one call.
    Raises `AssertionError` on a fault, `CannotRun` where it cannot be judged, and `UsageError` for bad arguments.
    """
    __tracebackhide__ = True
    for name, function in {"build": build, "batch": batch, "plain": build if plain is None else plain}.items():
        if not callable(function):
            raise UsageError(f"{name} is a {type(function).__name__} object: pass a function")
    limits.require_count("steps", steps, 1, _MOST_STEPS)
    limits.require_timeout("timeout", timeout)
    sizes = _counts("world_sizes", world_sizes, limits.MOST_RANKS)
    pieces = _counts("micro_batches", micro_batches, _MOST_MICRO_BATCHES)
    wanted = PROPERTIES if only is None else _listed("only", only)
    for name in wanted:
        limits.require_choice("a property in only", name, PROPERTIES)

    shared_launcher()  # first, so that its servers import torch while this process does
    with warnings.catch_warnings(action="ignore"):  # torch warns of its own deprecations on import
        from .judging import judge
        from .runs import Runs

    scratch = shared_launcher().folder  # it goes however this process ends
    layouts = sorted(Layout(size, count) for size in {1, *sizes} for count in pieces)
    with printable_errors(), tempfile.TemporaryDirectory(dir=scratch) as folder:
        with Runs(build, plain, steps, str(device), timeout, share_devices) as runs:
            report = judge(runs, batch, layouts, wanted, Path(folder))
        if report.faults or report.undecided:
            raise (Mismatch if report.faults else CannotRun)(str(report))
    for remark in report.remarks:
        warn(remark)


def _listed(name: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise UsageError(f"{name} is empty: give at least one value")
    return listed


def _counts(name: str, values: Any, most: int) -> set[int]:
    for value in (listed := _listed(name, values)):
        limits.require_count(f"each of {name}", value, 1, most)
    return set(map(int, listed))
