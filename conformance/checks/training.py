"""Checks a user's whole training loop, given as an object with `step` and `weights`."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from conformance import limits
from conformance.errors import UsageError
from conformance.ranks import shared_launcher
from conformance.result import Result
from conformance.training import judging
from conformance.training.layout import Layout, Setup
from conformance.training.loops.driver import LoopDriver, LoopSettings

from . import arguments
from .messages import printable_errors, warn

PROPERTIES = ("split", "ranks", "resume", "reshard")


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
) -> Result:
    """Assert that a training loop trains alike however it is shared out, and when it is resumed.

    Args:
        build: `build(setup)` returns a trainer with `step(batches)` and `weights()`. It may have `save(folder)` and
            `load(folder)`, and under model parallelism `data_share`.
        batch: `batch(step)` returns the whole batch of a step, which is cut by rows.
        plain: A second `build`, for the baseline. Without it the baseline is `build` on one rank.
        steps: The length of a run.
        world_sizes: Each of these, and 1, is tried with each number of micro-batches.
        micro_batches: How many a rank gets for one step.
        only: Some of "split", "ranks", "resume" and "reshard".
        device: A type of device, with a card for each rank.
        share_devices: Let ranks share a card if there are too few.
        timeout: Seconds for one call of `build` or of a method.

    Returns:
        What was checked and what was not. Each of its notes is also given as a warning.

    Raises:
        AssertionError: If a property fails.
        CannotRun: If a property cannot be judged, or the check does not fit on this machine.
        UsageError: If an argument is wrong, or the baseline raises.

    Examples:
        >>> import torch, torchcert
        >>> class Loop:
        ...     def __init__(self, setup):
        ...         self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        ...         self.optimizer = torch.optim.AdamW(self.model.parameters())
        ...     def step(self, batches):
        ...         self.optimizer.zero_grad()
        ...         for rows in batches:
        ...             (self.model(rows).square().mean() / len(batches)).backward()
        ...         self.optimizer.step()
        ...     def weights(self):
        ...         return self.model.module.state_dict()
        >>> torchcert.check_training(Loop, lambda step: torch.randn(12, 4), only=["split", "ranks"]).verdict
        'passed'
    """
    __tracebackhide__ = True
    for name, function in {"build": build, "batch": batch, "plain": plain or build}.items():
        if not callable(function):
            raise UsageError(f"{name} is a {type(function).__name__} object: pass a function")
    limits.require_count("steps", steps, 1, arguments.MOST_UPDATES)
    limits.require_timeout("timeout", timeout)
    layouts = arguments.layouts(world_sizes, micro_batches)
    wanted = arguments.properties(only, PROPERTIES)
    updates = steps if {"resume", "reshard"}.isdisjoint(wanted) else max(steps, 2)  # one must follow the restart
    settings, result = LoopSettings(build, plain, str(device), share_devices, timeout), Result()

    # The launcher's folder goes when this process ends, however it does.
    with printable_errors(), tempfile.TemporaryDirectory(dir=shared_launcher().folder) as folder:
        with contextlib.closing(LoopDriver(settings, layouts, updates, wanted, Path(folder))) as driver:
            driver.draw_batches(batch, steps)
            driver.layouts = _dividing(driver, result)
            judging.judge(driver, judging.find_baseline(driver, result), result)
            judging.say_what_was_arranged(driver, result)
        for name in PROPERTIES:
            result.add(name, "not checked", "it is not in `only`")
        result.require_passed()
    for note in result.notes:
        warn(note)
    return result


def _dividing(driver: LoopDriver, result: Result) -> list[Layout]:
    """The layouts among which the rows can be shared evenly."""
    rows = sorted({batch.rows for batch in driver.batches})
    fitting = []
    for layout in driver.layouts:
        is_even = all(count % layout.pieces == 0 for count in rows)
        if is_even or all(count % (driver.shares(layout) * layout.micro_batches) == 0 for count in rows):
            fitting.append(layout)
    left_out = [layout for layout in driver.layouts if layout not in fitting]
    size = f"a batch of {' or '.join(map(str, rows))} rows"
    on_ranks = [layout for layout in left_out if layout.ranks > 1]
    if on_ranks and all(layout.ranks == 1 for layout in fitting):
        raise UsageError(
            f"{size} cannot be cut for any layout on several ranks: give it a multiple of {on_ranks[0].pieces}"
        )
    if not fitting:
        raise UsageError(f"{size} cannot be cut into {left_out[0].pieces} equal pieces: give it a multiple of that")
    if left_out:
        names = "; ".join(map(str, left_out))
        result.note(f"{size} cannot be cut into equal pieces for these, which are left out: {names}")
    return fitting
