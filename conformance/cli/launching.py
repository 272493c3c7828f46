"""Starts a `certify` run on local ranks, or as one rank of a torchrun job."""

import argparse
import gc
import signal

from ..ranks import LocalLauncher, torchrun
from .certify import settings_from


def run(args: argparse.Namespace) -> int:
    rank, size = torchrun.job() or (0, None)
    settings = settings_from(args, size)
    with LocalLauncher() as local:  # first, so that it imports torch while this process does
        if rank > 0:
            return torchrun.serve(local, rank)
        # An interrupt during the import waits until there is a run to write its certificate.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        gc.disable()  # collections would take a quarter of the import, and later copy every page into each job
        from ..runner.run import Run

        gc.freeze()
        gc.enable()
        if size is None:
            return Run(local, settings).perform()
        launcher, code = torchrun.TorchrunLauncher(local, size), 2
        try:
            launcher.connect()
            code = Run(launcher, settings, size).perform()
        finally:
            launcher.dismiss(code)
        return code
