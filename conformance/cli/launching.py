"""Starts a `certify` run on local ranks, or as one rank of a torchrun job."""

import argparse
import gc
import math
import signal
import sys

from conformance.ranks import LocalLauncher, torchrun
from conformance.ranks.launcher import Launcher
from conformance.runner.settings import WORKER_MODULES, Settings

from .certify import settings_from

_LEAST_JOIN_SECONDS = 30


def run(args: argparse.Namespace) -> int:
    job = torchrun.job()
    if job is None:
        return _run_locally(settings_from(args))
    rank, job_size = job
    return _run_under_torchrun(settings_from(args, job_size, torchrun.machine_ranks()), rank, job_size)


def _run_locally(settings: Settings) -> int:
    why_stale = torchrun.left_over()
    if why_stale:
        print(f"torchcert: running locally: torchrun's variables are set, but {why_stale}", file=sys.stderr)
    first_rank = 0 if settings.only else None  # a few clauses may need only one of the two fork servers
    with _local_launcher(settings, first_rank) as local:
        return _certify(local, settings, None)


def _run_under_torchrun(settings: Settings, rank: int, job_size: int) -> int:
    """Rank 0 runs the certification. The other ranks start workers for it, and exit with its code."""
    join_seconds = min(torchrun.JOIN_SECONDS, max(_LEAST_JOIN_SECONDS, 5 * (settings.timeout or math.inf)))
    with _local_launcher(settings, rank) as local:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if rank > 0:
            return torchrun.serve(local, rank, join_seconds)
        launcher = torchrun.TorchrunLauncher(local, job_size)
        exit_code = 3  # if the ranks do not meet
        try:
            launcher.connect(join_seconds)
            exit_code = 2  # if the certification raises `UsageError`
            exit_code = _certify(launcher, settings, job_size)
        finally:
            launcher.dismiss(exit_code)
        return exit_code


def _local_launcher(settings: Settings, first_rank: int | None) -> LocalLauncher:
    """It is started before this process imports torch, so that its fork servers import it at the same time."""
    hide_cards = settings.placement.device == "cpu"
    return LocalLauncher(WORKER_MODULES, first_rank, settings.preload, hide_cards)


def _certify(launcher: Launcher, settings: Settings, job_size: int | None) -> int:
    # An interrupt during the import waits until there is a run to write its certificate.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    gc.disable()  # collections would take a quarter of the import, and later copy every page into each job
    from conformance.runner.certification import Certification
    from properties import CLAUSE_TEST_FILE

    gc.freeze()
    gc.enable()
    return Certification(launcher, settings, job_size).run(CLAUSE_TEST_FILE)
