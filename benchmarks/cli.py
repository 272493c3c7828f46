"""The command line."""

import argparse
import importlib.util
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from conformance.errors import CannotRun, RankFailed, UsageError

from . import catalogue, report, workers
from .catalogue import Workload
from .figures import Figure, figures_of, limits_for
from .lineup import BenchSettings

PASSED, FAILED, BAD_USAGE, INCOMPLETE = range(4)
RESULTS, PLOT = "results.json", "ratios.png"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    settings = BenchSettings(options.impl, options.device, options.out, options.tiny, options.rounds, options.timeout)
    try:
        chosen = catalogue.select(options.only, options.slow)
        found = workers.survey(settings)
        covered = [workload for workload in chosen if workload.part in (None, *found.parts)]
        if not covered:
            raise UsageError(f"{settings.impl} claims only {', '.join(found.parts)}, and --only chose none of that")
        limits = limits_for(covered, options.max_ratio, options.check_targets)
        _clear(settings.out)
        return _run(covered, settings, found, limits)
    except (UsageError, CannotRun) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, UsageError) else INCOMPLETE
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INCOMPLETE


def _run(workloads: list[Workload], settings: BenchSettings, found: workers.Survey, limits: dict[str, float]) -> int:
    hardware = workers.hardware(found)
    machine = ", ".join(found.cards) or f"{hardware['processor']}, {hardware['cores']} cores"
    title = f"{Path(settings.impl).name} on {machine}, torch {found.torch}"
    if settings.tiny:
        title += " (tiny sizes)"
    print(f"{title}\nparts: {', '.join(found.parts)}\n\n{report.HEADING}", flush=True)
    figures: list[Figure] = []
    measurements, failed, not_run = {}, {}, {}
    for workload in workloads:
        try:
            measured = workers.run(workload, settings, found)
        except RankFailed as error:
            failed[workload.id] = str(error)
            print(f"{workload.id} FAILED: {error}", flush=True)
        except CannotRun as error:
            not_run[workload.id] = str(error)
            print(f"{workload.id} NOT RUN: {error}", flush=True)
        else:
            measurements[workload.id] = report.as_data(measured)
            figures += figures_of(workload, measured, limits)
            print(report.describe(workload, measured), flush=True)

    outcome = {
        "over_limit": [figure.id for figure in figures if figure.exceeds(figure.limit)],
        "failed": failed,
        "not_run": not_run,
    }
    run = {"format": 1, "implementation": settings.impl, "device": settings.device, "tiny": settings.tiny}
    data = {"hardware": hardware, "figures": [asdict(figure) for figure in figures], "workloads": measurements}
    (settings.out / RESULTS).write_text(json.dumps(run | outcome | data, indent=1))
    if figures:
        _plot(figures, title, settings.out / PLOT)
        print(f"\n{report.summarise(figures)}")
    print(f"\nsaved in {settings.out}")
    for kind, ids in outcome.items():
        if ids:
            print(f"{kind.replace('_', ' ')}: {', '.join(ids)}")
    if failed or outcome["over_limit"]:
        return FAILED
    if not_run:
        return INCOMPLETE
    return PASSED


def _plot(figures: list[Figure], title: str, path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print(f"\nthere is no {path.name}, because matplotlib is not installed")
        return
    from . import plot

    plot.save(figures, title, path)


def _clear(out: Path) -> None:
    """Before the run, so that an old result cannot pass for this one's."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / PLOT).unlink(missing_ok=True)
        (out / RESULTS).write_text("{}")
    except OSError as error:
        raise UsageError(f"--out cannot be written: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Set an implementation beside PyTorch's own and the plain baseline."
    )
    add = parser.add_argument
    add("--impl", default="reference", help="a bundled name, a module name or a .py path (default: %(default)s)")
    add("--device", default="cpu", help="cpu (default), cuda, or another accelerator type")
    add("--only", action="append", default=[], metavar="GLOB", help="workloads to run, as 'named.*'; repeatable")
    add("--slow", action="store_true", help="add the certify.* workloads, which take minutes")
    add(
        "--max-ratio",
        action="append",
        default=[],
        type=_rule,
        metavar="[GLOB=]RATIO",
        help="exit 1 if a figure is above RATIO, as 'functional.*=1.1'; GLOB defaults to '*.time'; repeatable",
    )
    add("--check-targets", action="store_true", help="exit 1 if a figure is above its target")
    add("--out", type=Path, default=Path(".benchmarks"), metavar="DIR", help="for the results (default: %(default)s)")
    add("--rounds", type=_count, help="turns for each contender (default: each workload's own)")
    add("--timeout", type=_count, default=1800, metavar="SECONDS", help="for one workload (default: %(default)s)")
    add("--tiny", action="store_true", help="toy sizes, to try the harness; the figures mean little")
    return parser


def _rule(text: str) -> tuple[str, float]:
    glob, _, number = text.rpartition("=")
    try:
        if 0 <= float(number) < math.inf:
            return glob or "*.time", float(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{number!r} is not a finite ratio of 0 or more")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
