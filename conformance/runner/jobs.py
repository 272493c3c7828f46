"""Runs clauses side by side. A job is a process with its own pytest session and its own workers."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pytest

from conformance.clauses.clause import Clause
from conformance.ranks import Worlds, processes
from conformance.ranks.launcher import Launcher
from conformance.verdict.outcome import Outcome

from .clause_runner import ClauseRunner
from .plugin import JobPlugin
from .settings import Settings

# Nothing of the user's may reach the session: no settings, no conftest.py, no plugins.
_PYTEST_OPTIONS = [
    *("-c", os.devnull, "--noconftest"),
    *("--import-mode=importlib", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--tb=short"),
    *("-W", "ignore"),
]


def outcomes(
    launcher: Launcher, settings: Settings, clauses: Sequence[Clause], test_file: Path
) -> Generator[Outcome, None, None]:
    """Run the test in `test_file` for each clause, and yield the outcomes as they finish.

    `JobPlugin` supplies the test's arguments. Closing the iterator ends the jobs.
    """
    clauses = sorted(clauses, key=_slowest_first)  # so that the jobs finish at about the same time
    context = multiprocessing.get_context("fork")  # this process has imported torch, and has computed nothing
    counter = context.Value("i", 0)
    jobs: dict[Any, Any] = {}
    try:
        for core in _cores(min(settings.jobs, len(clauses))):
            receiver, sender = context.Pipe(duplex=False)
            receivers = [*jobs, receiver]
            arguments = (launcher, settings, clauses, test_file, counter, sender, receivers, core)
            job = context.Process(target=_run_job, args=arguments)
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


def _slowest_first(clause: Clause) -> tuple[bool, int]:
    cases_with_checkpoints = sum(case.uses_folder for case in clause.pinned)
    return not clause.on_ranks, -cases_with_checkpoints


def _cores(jobs: int) -> Sequence[int | None]:
    """The core to pin each job to. With a job for every core, ranks that share one wake each other faster."""
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) == jobs:
        return sorted(os.sched_getaffinity(0))
    return [None] * jobs


def _run_job(
    launcher: Launcher,
    settings: Settings,
    clauses: list[Clause],
    test_file: Path,
    counter: Any,
    sender: Connection,
    inherited_receivers: list[Any],
    core: int | None,
) -> None:
    """The main function of a job. `counter` is shared by all jobs, and holds the index of the next clause."""
    _detach_from_parent(core)
    launcher.disown()
    for connection in inherited_receivers:
        connection.close()
    worlds = Worlds(launcher, settings.placement)

    def claim() -> int:
        with counter.get_lock():
            index = counter.value
            counter.value += 1
        if index < len(clauses) and not clauses[index].on_ranks:
            worlds.keep_up_to(2)  # the clauses on ranks came first, so the larger worlds are done with
        return index

    with contextlib.closing(worlds):
        runner = ClauseRunner(worlds, settings, others=[clause.id for clause in clauses])
        arguments = [str(test_file), "--rootdir", str(test_file.parent), *_PYTEST_OPTIONS]
        pytest.main(arguments, plugins=[JobPlugin(clauses, runner, claim, sender.send)])


def _detach_from_parent(core: int | None) -> None:
    """Drop the signal handlers, test settings and standard output that the fork inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    processes.die_with(parent.pid)
    if core is not None:
        os.sched_setaffinity(0, {core})
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for name in list(os.environ):
        if name.startswith(("PYTEST_", "HYPOTHESIS_")):
            del os.environ[name]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
