"""What the scripts in a report's `reproducers/` call. Users keep those, so the arguments of `replay` must not change.

`runner/reproducer_script.py` writes the scripts.
"""

import contextlib
import copy
import sys
import warnings
from typing import Any

from conformance import limits
from conformance.clauses.case import Case, from_data
from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, Failure, Inapplicable, UsageError
from conformance.parts import catalogue
from conformance.parts.functional import migration as functional
from conformance.parts.named import migration as named
from conformance.parts.named.cases import Program
from conformance.parts.replicate import migration as replicate
from conformance.ranks import LocalLauncher, Worlds, devices
from conformance.ranks.launcher import Placement
from conformance.reports import streams
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.reproducer_script import FORMAT
from conformance.runner.settings import WORKER_MODULES, Settings
from conformance.text import printable
from conformance.verdict.outcome import PassedCase, Trial

# The trainer's cases are the same in both formats.
_FROM_FORMAT_1 = {"named": named.migrated, "functional": functional.migrated, "replicate": replicate.migrated}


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
    if len(sys.argv) > 1:
        impl = sys.argv[1]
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


def _described(result: Failure | PassedCase) -> str:
    if isinstance(result, Failure):
        return f"{result.kind} on rank {result.rank}: {result.message}\n{result.details}".strip()
    text = "this case passes"
    if not result.compared:
        text = "this case no longer fails, and compares nothing"
    if result.lacking:
        text += f", without what it lacks of {', '.join(sorted(result.lacking))}"
    return text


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
    """Turn a script's `CASES` into trials, and validate them."""
    trials = []
    try:
        for stored in cases:
            for case in _cases(clause, stored, format):
                trials.append(Trial(case, stored["world_size"]))
    except (TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"CASES must list dicts with a world_size and a case: {error!r}") from None
    if not trials:
        raise UsageError("CASES is empty")
    for trial in trials:
        least, most = 1, 1
        if clause.on_ranks or trial.case.on_ranks:
            least, most = trial.case.least_ranks, limits.MOST_RANKS
        limits.require_count("world_size", trial.world_size, least, most)
        for size in trial.case.stages(trial.world_size):
            limits.require_count("the ranks of a resume", size, 1, limits.MOST_RANKS)
    return trials


def _run(clause: Clause, trials: list[Trial], settings: Settings) -> Failure | PassedCase:
    ranks = max(max(trial.case.stages(trial.world_size)) for trial in trials)
    with LocalLauncher(WORKER_MODULES) as launcher:
        placement = devices.usable(launcher, settings.placement, ranks)
        with contextlib.closing(Worlds(launcher, placement)) as worlds:
            runner = ClauseRunner(worlds, settings)
            for trial in trials:
                result = runner.judge_with_blame(clause, trial)
                if isinstance(result, Failure):
                    break
    if isinstance(result, PassedCase) and result.left_to and not result.compared:
        raise CannotRun(f"nothing was compared, because the implementation breaks {min(result.left_to)}")
    return result
