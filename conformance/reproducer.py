"""Scripts that show one failure again. `replay` is what they call, so its arguments are a stored format."""

import contextlib
import copy
import pprint
import sys
import textwrap
import warnings
from pathlib import Path
from typing import Any

from conformance import limits
from conformance.clauses.case import Case, from_data, to_data
from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, Failure, Inapplicable, UsageError
from conformance.loading import implementation
from conformance.parts import catalogue
from conformance.parts.functional import migration as functional
from conformance.parts.named import migration as named
from conformance.parts.named.cases import Program
from conformance.parts.replicate import migration as replicate
from conformance.ranks import LocalLauncher, Worlds, devices
from conformance.ranks.launcher import Placement
from conformance.reports import streams
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import WORKER_MODULES, Settings
from conformance.text import printable
from conformance.verdict.certificate import transcript
from conformance.verdict.outcome import Evidence, Finding, Trial

FORMAT = 2
# The trainer's cases are the same in both formats.
_FROM_FORMAT_1 = {"named": named.migrated, "functional": functional.migrated, "replicate": replicate.migrated}


def script(clause: Clause, finding: Finding, settings: Settings) -> str:
    arguments: dict[str, Any] = {"impl": implementation.absolute(settings.impl)}
    if arguments["impl"] == settings.impl and settings.impl not in implementation.bundled():
        arguments["folder"] = str(Path(settings.folder).resolve())
    if settings.placement.device != "cpu" or settings.placement.backend not in (None, "gloo"):
        arguments |= vars(settings.placement)
    if settings.timeout:
        arguments["timeout"] = settings.timeout
    trials = [
        {"world_size": trial.world_size, "kind": type(trial.case).__name__, "case": to_data(trial.case)}
        for trial in finding.witness
    ]
    cases = pprint.pformat(trials, width=100, sort_dicts=False).replace("\n", "\n" + " " * len("CASES = "))
    notes = [f"{clause.id}: {clause.requirement}", f"Seen: {printable(finding.failure.message)[:400]}"]
    comments = "\n#\n".join(textwrap.fill(note, 110, initial_indent="# ", subsequent_indent="# ") for note in notes)
    if calls := transcript(finding.failure):
        comments += "\n#\n# The calls of the last case:\n#\n" + "\n".join(
            f"#     {line}" for line in calls.splitlines()
        )
    passed = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f'''\
"""Exits with 1 while the fault is there, and with 0 once it is mended. An argument names another implementation."""

{comments}

from math import inf, nan  # noqa: F401

from conformance.reproducer import replay

# What the fields mean, and their defaults: {type(finding.witness[-1].case).__module__}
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
    with streams.guarded(), warnings.catch_warnings(action="ignore"):
        try:
            if format not in (1, FORMAT):
                raise UsageError(f"this reproducer has format {format!r}, and this release reads 1 and {FORMAT}")
            settings = Settings(impl, folder, timeout=timeout, placement=Placement(device, backend, shared))
            clause = catalogue.find(clause_id)
            result = _run(clause, read_trials(clause, cases, format), settings)
        except (UsageError, CannotRun, Inapplicable) as error:
            print(printable(f"{clause_id} could not be checked: {error}"), file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 3
        print(printable(f"{clause_id}: {_described(result)}"))
        return int(isinstance(result, Failure))


def _described(result: Failure | Evidence) -> str:
    if isinstance(result, Failure):
        return f"{result.kind} on rank {result.rank}: {result.message}\n{result.details}".strip()
    without = f", without what it lacks of {', '.join(sorted(result.lacking))}" if result.lacking else ""
    return f"this case {'passes' if result.compared else 'no longer fails, and compares nothing'}{without}"


def _cases(clause: Clause, stored: dict[str, Any], format: int) -> list[Case]:
    part, _, rest = clause.id.partition(".")
    is_old = format == 1 and part in _FROM_FORMAT_1
    trials = [stored]
    if is_old:
        trials = _FROM_FORMAT_1[part](rest, copy.deepcopy(stored["case"]))
    kinds = {type(case).__name__: type(case) for case in clause.pinned}
    default_kind = type(clause.pinned[0]).__name__
    cases = []
    for trial in trials:
        case = from_data(kinds[trial.get("kind", default_kind)], trial["case"])
        if is_old and isinstance(case, Program):
            case = case.with_required_flags()
        cases.append(case)
    return cases


def read_trials(clause: Clause, cases: list[dict[str, Any]], format: int) -> list[Trial]:
    try:
        trials = [Trial(case, one["world_size"]) for one in cases for case in _cases(clause, one, format)]
    except (TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"CASES must list dicts with a world_size and a case: {error!r}") from None
    if not trials:
        raise UsageError("CASES is empty")
    for trial in trials:
        sizes = (trial.case.least_ranks, limits.MOST_RANKS) if clause.on_ranks or trial.case.on_ranks else (1, 1)
        limits.require_count("world_size", trial.world_size, *sizes)
        for size in trial.case.stages(trial.world_size):
            limits.require_count("the ranks of a resume", size, 1, limits.MOST_RANKS)
    return trials


def _run(clause: Clause, trials: list[Trial], settings: Settings) -> Failure | Evidence:
    ranks = max(size for trial in trials for size in trial.case.stages(trial.world_size))
    with LocalLauncher(WORKER_MODULES) as launcher:
        placement = devices.usable(launcher, settings.placement, ranks)
        with contextlib.closing(Worlds(launcher, placement)) as worlds:
            runner = ClauseRunner(worlds, settings)
            for trial in trials:
                if isinstance(result := runner.judge_for_its_own(clause, trial), Failure):
                    break
    if isinstance(result, Evidence) and result.left_to and not result.compared:
        raise CannotRun(f"nothing was compared, because the implementation breaks {min(result.left_to)}")
    return result
