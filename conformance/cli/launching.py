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
    rank, size = torchrun.job() or (0, None)
    settings = settings_from(args, size, torchrun.machine_ranks() if size else None)
    if sign := torchrun.left_over():
        print(f"torchcert: running locally: torchrun's variables are set, but {sign}", file=sys.stderr)
    seconds = min(torchrun.JOIN_SECONDS, max(_LEAST_JOIN_SECONDS, 5 * (settings.timeout or math.inf)))
    first_rank = rank if settings.only or size else None
    # First, so that it imports torch while this process does. A few clauses, or one rank, may need only one server.
    hide_cards = settings.placement.device == "cpu"
    with LocalLauncher(WORKER_MODULES, first_rank, settings.preload, hide_cards) as local:
        if size is None:
            return _perform(local, settings, size)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if rank > 0:
            return torchrun.serve(local, rank, seconds)
        launcher, code = torchrun.TorchrunLauncher(local, size), 3
        try:
            launcher.connect(seconds)
            code = 2
            code = _perform(launcher, settings, size)
        finally:
            launcher.dismiss(code)
        return code


def _perform(launcher: Launcher, settings: Settings, job_size: int | None) -> int:
    # An interrupt during the import waits until there is a run to write its certificate.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    gc.disable()  # collections would take a quarter of the import, and later copy every page into each job
    from conformance.runner.run import Run

    gc.freeze()
    gc.enable()
    return Run(launcher, settings, job_size).perform()
