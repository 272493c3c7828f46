"""Runs clauses side by side. A job is a process with its own pytest session and its own workers."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import pytest

from conformance.clauses.clause import Clause
from conformance.loading.locations import ROOT
from conformance.ranks import Worlds, processes
from conformance.ranks.launcher import Launcher
from conformance.verdict.outcome import Outcome

from .clause_runner import ClauseRunner
from .plugin import JobPlugin
from .settings import Settings

_TESTS = ROOT / "properties" / "test_clauses.py"
# Nothing of the user's may reach the session: no settings, no conftest.py, no plugins.
_ARGUMENTS = [
    *(str(_TESTS), "-c", os.devnull, "--rootdir", str(_TESTS.parent), "--noconftest"),
    *("--import-mode=importlib", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--tb=short"),
    *("-W", "ignore"),
]


def outcomes(launcher: Launcher, settings: Settings, clauses: Sequence[Clause]) -> Generator[Outcome, None, None]:
    """In the order in which they finish. Closing the iterator ends the jobs."""
    # The slow ones first, for an even finish.
    clauses = sorted(clauses, key=lambda one: (not one.on_ranks, -sum(case.uses_folder for case in one.pinned)))
    context = multiprocessing.get_context("fork")  # this process has imported torch, and has computed nothing
    counter = context.Value("i", 0)
    jobs: dict[Any, Any] = {}
    try:
        for core in _cores(min(settings.jobs, len(clauses))):
            receiver, sender = context.Pipe(duplex=False)
            job = context.Process(
                target=_job, args=(launcher, settings, clauses, counter, sender, [*jobs, receiver], core)
            )
            job.start()
            jobs[receiver] = job
            sender.close()
        running = list(jobs)
        while running:
            ready: list[Any] = wait(running)
            for receiver in ready:
                try:
                    yield receiver.recv()
                except EOFError:
                    running.remove(receiver)
    finally:
        for job in jobs.values():
            job.kill()
            job.join()


def _cores(jobs: int) -> Sequence[int | None]:
    """If the jobs fill the machine, each keeps to one core with its ranks, which then wake each other cheaply."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    return cores if len(cores) == jobs else [None] * jobs


def _job(
    launcher: Launcher,
    settings: Settings,
    clauses: list[Clause],
    counter: Any,
    sender: Connection,
    unused: list[Any],
    core: int | None,
) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    processes.die_with(parent.pid)
    if core is not None:
        os.sched_setaffinity(0, {core})
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    launcher.disown()
    for connection in unused:
        connection.close()
    for name in [name for name in os.environ if name.startswith(("PYTEST_", "HYPOTHESIS_"))]:
        del os.environ[name]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    worlds = Worlds(launcher, settings.placement)

    def claim() -> int:
        with counter.get_lock():
            index = counter.value
            counter.value += 1
        if index < len(clauses) and not clauses[index].on_ranks:
            worlds.keep_up_to(2)  # the clauses on ranks came first
        return index

    with contextlib.closing(worlds):
        runner = ClauseRunner(worlds, settings, others=[clause.id for clause in clauses])
        pytest.main(_ARGUMENTS, plugins=[JobPlugin(clauses, runner, claim, sender.send)])
