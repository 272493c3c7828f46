"""The clauses as tests in a user's own pytest run."""

import atexit
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import pytest
import torch

from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, UsageError
from conformance.loading import implementation, sources
from conformance.ranks import Worlds, devices, fork_server, shared_launcher
from conformance.ranks.launcher import Placement
from conformance.reports import terminal, wording
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.selection import choose
from conformance.runner.settings import WORKER_MODULES, Settings
from conformance.verdict.clause_entry import clause_entry
from conformance.verdict.known_failures import applying, read_all

from .generation import generated_cases


def clause_tests(
    impl: str | Path,
    *,
    parts: Sequence[str] = (),
    level: str = "strict",
    only: Sequence[str] = (),
    profile: str = "certify",
    seed: int = 0,
    device: str = "cpu",
    share_devices: bool = False,
    timeout: float | None = None,
    known_failures: str | Path | None = None,
) -> Callable[[Clause], None]:
    """Make a pytest test that runs the clauses on an implementation, with one test id for each clause.

    Assign the result to a name that starts with `test_` in a test module. A clause that fails or cannot run fails
    its test, and a known failure is an xfail. The options are those of `torchcert certify`. No report is written.

    Args:
        impl: A `.py` file, a module name or a bundled name. A `Path` always means a file or a package's folder.
        parts: The parts to check, such as `"replicate"`. By default, all that the implementation claims.
        level: `"core"`, or `"strict"`, which includes core.
        only: Globs of the clause ids to run, such as `"named.load.*"`. By default, all.
        profile: `"quick"` runs the pinned cases, `"certify"` adds generated ones, and `"deep"` adds many more.
        seed: For the generated cases.
        device: A device type, such as `"cpu"` or `"cuda"`.
        share_devices: Let ranks share an accelerator if there are too few.
        timeout: Seconds for one case, after which it counts as a hang. By default, 60.
        known_failures: A TOML file of the clauses that are expected to fail.

    Returns:
        A test function that is parametrized by clause.

    Raises:
        UsageError: If an option or the known-failures file is invalid, or the implementation cannot be loaded.
        CannotRun: If no worker process can be started to load the implementation.

    Examples:
        In `test_my_impl.py`:

        >>> from torchcert import clause_tests
        >>> test_conformance = clause_tests("my_impl.py", level="core")  # doctest: +SKIP
    """
    if fork_server.preloaded:  # a check's worker imports the test module for its functions, and runs no tests
        return lambda clause: None
    known_file = None
    if known_failures is not None:
        known_file = Path(_path("known_failures", known_failures))
    settings = Settings(
        impl=implementation.absolute(_path("impl", impl)),
        folder=str(Path.cwd()),
        parts=_as_tuple("parts", parts),
        level=level,
        only=_as_tuple("only", only),
        profile=profile,
        seed=seed,
        timeout=timeout,
        placement=Placement(device, shared=share_devices),
        known_failures=known_file,
    )
    known = {}
    if known_file is not None:
        known = read_all(known_file, torch.__version__)
    identity, clauses = choose(shared_launcher(WORKER_MODULES), settings)

    runners: list[ClauseRunner] = []

    @atexit.register
    def close() -> None:
        while runners:
            runners.pop().worlds.close()

    def runner() -> ClauseRunner:
        """Its workers are kept from test to test, for as long as the environment stays the same."""
        launcher = shared_launcher(WORKER_MODULES)
        if not runners or runners[0].worlds.launcher is not launcher:
            close()
            ranks = 1
            if any(clause.on_ranks for clause in clauses):
                ranks = settings.most_ranks
            worlds = Worlds(launcher, devices.usable(launcher, settings.placement, ranks))
            runners.append(ClauseRunner(worlds, settings, partial(generated_cases, settings=settings)))
        return runners[0]

    @pytest.mark.parametrize("clause", clauses, ids=[clause.id for clause in clauses])
    def test(clause: Clause) -> None:
        with warnings.catch_warnings(action="ignore"):  # under -W error, those of torch and Hypothesis would fail it
            outcome = runner().run(clause)
        try:
            sources.fingerprint(identity["sources"] | outcome.sources)
        except CannotRun as error:
            outcome.failure, outcome.not_run = None, str(error)
        entry = clause_entry(clause, outcome, known.get(clause.id), profile != "quick", applying(known))
        if entry["status"] == "known-failure":
            pytest.xfail(wording.known_line(entry))
        if "blocked_by" in entry:
            pytest.xfail(entry["reason"])
        if entry["status"] == "failed":
            pytest.fail(terminal.describe(entry), pytrace=False)
        if entry["status"] == "not-run" or entry.get("stale"):
            pytest.fail(f"{clause.id}: {entry.get('reason', wording.STALE)}", pytrace=False)

    return test


def _path(name: str, value: object) -> str:
    """A `Path` is a file or folder, even where the same string would be a bundled name."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a string or a path, not {value!r}")
    if isinstance(value, str):
        return value
    return str(Path(value).resolve())


def _as_tuple(name: str, value: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise UsageError(f"{name} must be a string or a list of strings, not {value!r}")
    if isinstance(value, str):
        return (value,)
    return tuple(value)
