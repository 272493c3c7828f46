"""Scripts that show one failure again. `replay` is what they call, so its arguments are a stored format."""

import contextlib
import pprint
import sys
import textwrap
from pathlib import Path
from typing import Any

from . import catalogue, implementation
from .case import from_data, to_data
from .clause import Clause
from .errors import CannotRun, Inapplicable, UsageError
from .ranks import LocalLauncher, Worlds
from .ranks.launcher import Placement
from .runner.clause_runner import ClauseRunner
from .runner.outcome import Outcome, Trial
from .runner.settings import Settings
from .verdict.certificate import printable

FORMAT = 1


def script(clause: Clause, outcome: Outcome, settings: Settings) -> str:
    assert outcome.failure is not None
    arguments: dict[str, Any] = {"impl": implementation.absolute(settings.impl)}
    if arguments["impl"] == settings.impl and settings.impl not in implementation.bundled():
        arguments["folder"] = str(Path(settings.folder).resolve())
    if settings.placement.device != "cpu" or settings.placement.backend not in (None, "gloo"):
        arguments |= vars(settings.placement)
    if settings.timeout:
        arguments["timeout"] = settings.timeout
    trials = [{"world_size": trial.world_size, "case": to_data(trial.case)} for trial in outcome.witness]
    cases = pprint.pformat(trials, width=100, sort_dicts=False).replace("\n", "\n" + " " * len("CASES = "))
    notes = [f"{clause.id}: {clause.requirement}", f"Seen: {printable(outcome.failure.message)[:400]}"]
    comments = "\n#\n".join(textwrap.fill(note, 110, initial_indent="# ", subsequent_indent="# ") for note in notes)
    passed = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f'''\
"""Exits with 1 while the fault is there, and with 0 once it is mended. An argument names another implementation."""

{comments}

from math import inf, nan  # noqa: F401

from conformance.reproducer import replay

# What the fields mean, and their defaults: {type(outcome.witness[-1].case).__module__}
CASES = {cases}

if __name__ == "__main__":
    raise SystemExit(replay({clause.id!r}, CASES, format={FORMAT}{passed}))
'''


def replay(
    clause_id: str,
    cases: list[dict[str, Any]],
    *,
    format: int,
    impl: str,
    folder: str = ".",
    device: str = "cpu",
    backend: str | None = None,
    shared: bool = False,
    timeout: float | None = None,
) -> int:
    """Run the cases in order on fresh ranks, print the first failure, and return an exit code of `certify`."""
    impl = sys.argv[1] if len(sys.argv) > 1 else impl
    settings = Settings(impl, folder, timeout=timeout, placement=Placement(device, backend, shared))
    try:
        if format != FORMAT:
            raise UsageError(f"this reproducer has format {format!r}, and this release reads format {FORMAT}")
        clause = catalogue.find(clause_id)
        trials = [Trial(from_data(type(clause.pinned[0]), one["case"]), one["world_size"]) for one in cases]
        with LocalLauncher() as launcher, contextlib.closing(Worlds(launcher, settings.placement)) as worlds:
            runner = ClauseRunner(worlds, settings)
            failure = next(filter(None, (runner.attempt(clause, trial) for trial in trials)), None)
    except (UsageError, CannotRun, Inapplicable) as error:
        print(printable(f"{clause_id} could not be checked: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3
    if failure is None:
        print(f"{clause_id}: this case passes")
        return 0
    print(
        printable(f"{clause_id}: {failure.kind} on rank {failure.rank}: {failure.message}\n{failure.details}").strip()
    )
    return 1
