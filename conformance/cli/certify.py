"""`torchcert certify`: its options."""

import argparse
import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from conformance.errors import UsageError
from conformance.loading.implementation import PARTS, bundled
from conformance.ranks import torchrun
from conformance.ranks.launcher import Placement
from conformance.reports import folder
from conformance.runner.settings import LARGEST_NEEDED, LEVELS, PROFILES, USUAL_TIMEOUT, USUAL_WORLD_SIZES, Settings

_USUAL_JOBS = 8


def add_report_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, default=Settings.report, metavar="FOLDER", help="for the reports (default: %(default)s)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--impl", default="reference", help=f"a .py path, a module, or one of {', '.join(bundled())}")
    add("--part", action="append", choices=list(PARTS), default=[], help="repeatable (default: all that it claims)")
    add("--level", choices=LEVELS, default="strict", help="strict includes core (default: strict)")
    add("--only", action="append", default=[], metavar="GLOB", help="clause ids, as 'named.load.*'; repeatable")
    add("--profile", choices=PROFILES, default="certify", help="pinned cases; plus generated ones (default); many more")
    add("--seed", type=int, help="for generated cases (default: 0, and a fresh one for deep)")
    add("--timeout", type=float, metavar="SECONDS", help=f"for one case (default: {USUAL_TIMEOUT:.0f})")
    add("--device", default="cpu", help="cpu (default), cuda, or another accelerator type")
    add("--backend", help="of torch.distributed (default: the device's usual)")
    add("--world-size", type=_sizes, metavar="N,N", help="caps the run (default: 2,3, and 4 where a case needs it)")
    add("--share-devices", action="store_true", help="let ranks share a card if there are too few")
    add("--shared-folder", type=Path, metavar="FOLDER", help="for checkpoints, under torchrun: one that all ranks see")
    add("--jobs", type=int, help=f"clauses side by side (default: one a core up to {_USUAL_JOBS}; 1 on a card)")
    add("--preload", action="append", default=[], metavar="MODULE", help="import it once for all workers; repeatable")
    add("--known-failures", type=Path, metavar="FILE", help="a TOML file of clause ids, each with a reason")
    add_report_argument(parser)


def _sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted(set(map(int, text.split(",")))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of world sizes, as 2,3") from None


def settings_from(args: argparse.Namespace, job_size: int | None = None, machine_ranks: int | None = None) -> Settings:
    sizes, most = _world_sizes(args.world_size, job_size)
    return Settings(
        impl=args.impl,
        parts=tuple(args.part),
        level=args.level,
        only=tuple(args.only),
        profile=args.profile,
        seed=_seed(args),
        timeout=args.timeout,
        placement=Placement(args.device, args.backend, args.share_devices),
        world_sizes=sizes,
        most_ranks=most,
        jobs=_jobs(args, job_size),
        preload=tuple(args.preload),
        known_failures=args.known_failures,
        report=args.report,
        job_size=job_size,
        machine_ranks=machine_ranks,
        shared_folder=args.shared_folder and args.shared_folder.absolute(),
    )


def _world_sizes(requested: tuple[int, ...] | None, job_size: int | None) -> tuple[tuple[int, ...], int]:
    """The sizes to run at, and the most ranks that any case may use."""
    needed = max(requested or [2])
    if job_size is not None and job_size < needed:
        raise UsageError(f"the torchrun job has {job_size} ranks, and needs {needed}")
    if requested:
        return requested, max(requested)
    if job_size is None:
        return USUAL_WORLD_SIZES, LARGEST_NEEDED
    smaller = [size for size in USUAL_WORLD_SIZES if size < job_size]
    return (*smaller, job_size), job_size  # the job's own size too, or some machines would never take part


def _seed(args: argparse.Namespace) -> int:
    if args.seed is not None:
        return args.seed
    if args.profile == "deep":
        return secrets.randbits(31)
    return 0


def _jobs(args: argparse.Namespace, job_size: int | None) -> int:
    if job_size:
        return 1
    if args.jobs is not None:
        return args.jobs
    if args.device != "cpu":
        return 1
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min(cores, _USUAL_JOBS)


@contextlib.contextmanager
def report_folder(arguments: list[str]) -> Iterator[None]:
    """Lock and clear the report folder before the options are validated, so bad usage leaves no old certificate."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_report_argument(parser)
    report = parser.parse_known_args(arguments)[0].report
    rank, _ = torchrun.job() or (0, None)
    if rank > 0 or "-h" in arguments or "--help" in arguments:
        yield
        return
    with folder.taken(report):
        yield
