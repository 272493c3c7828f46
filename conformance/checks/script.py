"""Checks a training script as it is, without editing it."""

import contextlib
import os
import shlex
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conformance import limits
from conformance.errors import UsageError
from conformance.ranks import devices, shared_launcher
from conformance.ranks.launcher import Placement
from conformance.result import Result
from conformance.training import judging_scripts
from conformance.training.layout import Layout
from conformance.training.scripts.command import Command
from conformance.training.scripts.driver import WORKER_MODULES, ScriptDriver, ScriptSettings, workspace_for

from . import arguments
from .messages import printable_errors, warn

PROPERTIES = ("ranks", "split", "resume", "reshard", "data", "crash", "metric")
GLOBAL_BATCH, UPDATES, TIMEOUT = 12, 30, 300.0


@dataclass(frozen=True)
class ScriptOptions:
    """The arguments of `check_script`, and the options of `torchcert run`."""

    words: Sequence[str]
    resume: str | Sequence[str] | None = None
    metric: str | Iterable[str] = ()
    global_batch: int = GLOBAL_BATCH
    updates: int = UPDATES
    world_sizes: Iterable[int] | None = None
    micro_batches: Iterable[int] | None = None
    model_parallel: int = 1
    only: Iterable[str] | None = None
    device: str = "cpu"
    share_devices: bool = False
    timeout: float = TIMEOUT
    preload: str | Iterable[str] = ()


def check_script(script: str | os.PathLike[str] | Sequence[Any], *script_arguments: Any, **options: Any) -> Result:
    """Assert that a training script is safe to launch: the same as `torchcert run`, for a test.

    Args:
        script: What `torchrun` would get: a path or "-m", or a list of all the words.
        *script_arguments: The words that follow. They may hold placeholders, such as "{batch}" and "{folder}".
        **options: Those of `torchcert run`: `resume`, `metric`, `global_batch`, `updates`, `world_sizes`,
            `micro_batches`, `model_parallel`, `only`, `device`, `share_devices`, `timeout` and `preload`.

    Returns:
        What was checked and what was not. Each of its notes is also given as a warning.

    Raises:
        AssertionError: If a property fails.
        CannotRun: If a property that is turned on cannot be judged.
        UsageError: If an argument is wrong, or the script cannot run at all.

    Examples:
        >>> import torchcert
        >>> torchcert.check_script(
        ...     "train.py", "--batch-size", "{batch}", "--out", "{folder}", resume="--resume {folder}"
        ... )  # doctest: +SKIP
    """
    __tracebackhide__ = True
    unknown = sorted(options.keys() - ScriptOptions.__dataclass_fields__.keys() | {"words"} & options.keys())
    if unknown:
        raise UsageError(
            f"check_script has no option {unknown[0]}, only {', '.join(list(ScriptOptions.__dataclass_fields__)[1:])}"
        )
    if isinstance(script, os.PathLike) or (isinstance(script, str) and (script_arguments or Path(script).exists())):
        script = [script]
    with printable_errors():
        result = examine(ScriptOptions([*_words("script", script), *map(str, script_arguments)], **options))
        result.require_passed()
    for note in result.notes:
        warn(note)
    return result


def examine(options: ScriptOptions, at_the_end: Callable[[ScriptDriver, Result], None] | None = None) -> Result:
    """`at_the_end` can still read the records of the runs, also if the check ends in an error."""
    limits.require_count("the global batch", options.global_batch, 1)
    limits.require_count("updates", options.updates, 2, arguments.MOST_UPDATES)
    limits.require_count("the model-parallel size", options.model_parallel, 1, limits.MOST_RANKS)
    limits.require_timeout("timeout", options.timeout)
    resume = None if options.resume is None else tuple(_words("resume", options.resume))
    command = Command(tuple(options.words), resume, options.global_batch, options.model_parallel)
    metrics, preload = _texts("metric", options.metric), _texts("preload", options.preload)
    result = Result()
    wanted = _turned_on(command, metrics, options.only, result)
    layouts = _layouts(command, options, result)
    workspace_for(command, Path()).require_small()

    launcher = shared_launcher(WORKER_MODULES, preload)
    wanted_placement = Placement(str(options.device), shared=bool(options.share_devices))
    placement = devices.usable(launcher, wanted_placement, max(layout.ranks for layout in layouts))
    settings = ScriptSettings(command, launcher, placement, options.timeout)
    # The launcher's folder goes when this process ends, however it does.
    with (
        tempfile.TemporaryDirectory(dir=launcher.folder) as folder,
        contextlib.closing(ScriptDriver(settings, layouts, options.updates, wanted, Path(folder).resolve())) as driver,
    ):
        try:
            judging_scripts.judge(driver, metrics, result)
        finally:
            result.properties = {name: result.properties[name] for name in PROPERTIES if name in result.properties}
            if at_the_end is not None:
                at_the_end(driver, result)
    return result


def _words(name: str, given: Any) -> list[str]:
    """Text is split as a shell would split it, and no shell ever sees it."""
    if not isinstance(given, str | Iterable):
        raise UsageError(f"{name} is {given!r}: give a string or a list of words")
    try:
        return shlex.split(given) if isinstance(given, str) else [str(word) for word in given]
    except ValueError as error:
        raise UsageError(f"{name} cannot be split into words: {error}") from None


def _texts(name: str, given: Any) -> list[str]:
    texts = arguments.as_list(name, given) if given else []
    for text in texts:
        limits.require_text(name, text)
    return texts


def _turned_on(command: Command, metrics: list[str], only: Any, result: Result) -> list[str]:
    if metrics and not command.has("batch"):
        raise UsageError("--metric needs {batch} among the script's arguments, so that all layouts can train alike")
    needs = {
        "{batch} among the script's arguments": (command.has("batch"), ("split", "reshard")),
        "--resume": (command.resume is not None, ("resume", "reshard", "crash")),
        "--metric": (bool(metrics), ("metric",)),
    }
    asked, wanted = arguments.properties(only, PROPERTIES), []
    for name in PROPERTIES:
        lacking = [what for what, (is_given, names) in needs.items() if name in names and not is_given]
        if name not in asked:
            result.add(name, "not checked", "--only leaves it out")
        elif lacking and only is not None:
            raise UsageError(f"{name} needs {' and '.join(lacking)}")
        elif lacking:
            result.add(name, "not checked", f"it needs {' and '.join(lacking)}")
        else:
            wanted.append(name)
    return wanted


def _layouts(command: Command, options: ScriptOptions, result: Result) -> list[Layout]:
    sizes, counts, together = options.world_sizes, options.micro_batches, command.model_parallel
    can_accumulate = command.has("micro_batches", "pieces")
    if sizes is None:
        sizes = [2, 3] if together == 1 else [together]
    if counts is None:
        counts = [1, 2] if can_accumulate else [1]
    layouts = arguments.layouts(sizes, counts)
    if not can_accumulate and any(layout.micro_batches > 1 for layout in layouts):
        raise UsageError("--micro-batches needs {micro_batches} or {pieces} among the script's arguments")
    for layout in layouts:
        if layout.ranks > 1 and layout.ranks % together:
            raise UsageError(
                f"with --model-parallel {together}, a world size must be a multiple of that, not {layout.ranks}"
            )
    fitting = [layout for layout in layouts if command.divides(layout)]
    left_out = [layout for layout in layouts if layout not in fitting]
    if left_out and not any(layout.ranks > 1 for layout in fitting):
        raise UsageError(f"--global-batch {command.global_batch} cannot be cut into equal pieces for {left_out[-1]}")
    if left_out:
        names = "; ".join(map(str, left_out))
        result.note(
            f"{command.global_batch} rows cannot be cut into equal pieces for these, which are left out: {names}"
        )
    # On cards, two machines' LOCAL_RANK 0 would be one card.
    shared_out = [layout for layout in fitting if command.shares(layout) > 1]
    if shared_out and str(options.device) == "cpu":
        fitting.append(replace(shared_out[0], machines=2))
    return sorted({Layout(), *fitting}, key=lambda layout: (layout.machines, layout))
