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
from conformance.verdict import certificate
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
    """A test for each clause id: `test_conformance = clause_tests("my_impl.py")`. Options are those of `certify`."""
    if fork_server.preloaded:  # a check's worker imports the test module for its functions, and runs no tests
        return lambda clause: None
    listed = None if known_failures is None else Path(_path("known_failures", known_failures))
    settings = Settings(
        impl=implementation.absolute(_path("impl", impl)),
        folder=str(Path.cwd()),
        parts=_several("parts", parts),
        level=level,
        only=_several("only", only),
        profile=profile,
        seed=seed,
        timeout=timeout,
        placement=Placement(device, shared=share_devices),
        known_failures=listed,
    )
    known = read_all(listed, torch.__version__) if listed else {}
    identity, clauses = choose(shared_launcher(WORKER_MODULES), settings)

    runners: list[ClauseRunner] = []

    @atexit.register
    def close() -> None:
        while runners:
            runners.pop().worlds.close()

    def runner() -> ClauseRunner:
        """Its workers are kept from test to test, for as long as the environment stays the same."""
        if not runners or runners[0].worlds.launcher is not shared_launcher(WORKER_MODULES):
            close()
            ranks = settings.most_ranks if any(clause.on_ranks for clause in clauses) else 1
            worlds = Worlds(
                shared_launcher(WORKER_MODULES),
                devices.usable(shared_launcher(WORKER_MODULES), settings.placement, ranks),
            )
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
        entry = certificate.clause_entry(clause, outcome, known.get(clause.id), profile != "quick", applying(known))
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
    return value if isinstance(value, str) else str(Path(value).resolve())


def _several(name: str, value: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise UsageError(f"{name} must be a string or a list of strings, not {value!r}")
    return (value,) if isinstance(value, str) else tuple(value)
