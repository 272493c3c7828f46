"""`torchcert run SCRIPT`"""

import argparse
import contextlib
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance.checks.script import GLOBAL_BATCH, PROPERTIES, TIMEOUT, UPDATES, ScriptOptions, examine
from conformance.errors import CannotRun, UsageError
from conformance.reports import folder
from conformance.reports.script import report
from conformance.result import Result
from conformance.text import printable
from conformance.training.scripts.driver import ScriptDriver

from .certify import add_report_argument

PURPOSE = "check a training script as it is, in place of torchrun"
_EPILOG = """\
All that follows the script is the script's. There, and in --resume, these are filled in:
  {batch}          the rows of one micro-batch on one rank; turns on split
  {micro_batches}  the micro-batches of one update on one rank
  {ranks}          the world size
  {pieces}         {ranks} times {micro_batches}
  {folder}         an empty folder for the run's output
  {checkpoint}     in --resume: what was written last in that folder

example:
  torchcert run --resume '--resume {folder}' train.py --batch-size {batch} --out {folder}

exit code: 0 all holds, 1 a fault, 2 bad usage or a script that cannot run, 3 not judged"""
_EXIT_CODES = {"passed": 0, "failed": 1, "incomplete": 3}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_INTERRUPTED = "interrupted"
_FLAGS = ("-h", "--help", "--share-devices", "--standalone", "--no-python", "--run-path")  # ours and torchrun's
_TORCHRUN_OPTIONS = (
    *("--standalone", "--nnodes", "--node-rank", "--master-addr", "--master-port", "--local-addr", "--role"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--max-restarts", "--monitor-interval"),
    *("--start-method", "--no-python", "--run-path", "--log-dir", "--redirects", "--tee", "--local-ranks-filter"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchcert run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [script arguments]",
        description=PURPOSE,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--resume", metavar="ARGUMENTS", help="what a restart adds, as one word; '' if the script finds its checkpoint")
    add("--metric", action="append", default=[], metavar="NAME", help="a number that rank 0 prints; repeatable")
    add("--global-batch", type=int, default=GLOBAL_BATCH, metavar="N", help="rows of an update (default: %(default)s)")
    add("--updates", type=int, default=UPDATES, metavar="N", help="a run is stopped after these (default: %(default)s)")
    add("--world-size", type=_counts, metavar="N,N", help="tried besides 1 (default: 2,3)")
    add("--micro-batches", type=_counts, metavar="N,N", help="default: 1,2 with {micro_batches} or {pieces}, else 1")
    add("--model-parallel", type=int, default=1, metavar="N", help="so many neighbouring ranks share their rows")
    add("--only", action="extend", type=_names, metavar="NAME,NAME", help=f"of {', '.join(PROPERTIES)}; repeatable")
    add("--device", default="cpu", help="cpu (default), cuda, or another accelerator type")
    add("--share-devices", action="store_true", help="let ranks share a card if there are too few")
    add("--timeout", type=float, default=TIMEOUT, metavar="SECONDS", help="for one run (default: %(default).0f)")
    add("--preload", action="append", default=[], metavar="MODULE", help="import it once for all runs; repeatable")
    add_report_argument(parser)
    return parser


def _counts(text: str) -> list[int]:
    try:
        return [int(count) for count in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers, as 2,3") from None


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def separate(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the words from the script on.

    Each option is joined with its value, since argparse would take a value that begins with a dash for an option.
    """
    own: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word in ("-m", "--module"):
            return own, ["-m", *rest]
        needs_value = word.replace("_", "-") not in _FLAGS and "=" not in word
        if needs_value and rest and (word == "--resume" or not _is_option(rest[0])):
            word += "=" + rest.pop(0)
        own.append(word)
    return own, rest


def _is_option(word: str) -> bool:
    return word.startswith("--") or word in ("-h", "-m")


def parse(arguments: list[str]) -> ScriptOptions:
    """Like argparse, it raises `SystemExit` after a malformed value or `--help`."""
    own, words = separate(arguments)
    args, unknown = _parser().parse_known_args(own)
    if unknown:
        raise UsageError(_about_unknown(unknown[0].partition("=")[0]))
    if not words and args.resume:
        raise UsageError(
            f"name a script: --resume took {args.resume} for its value. If it needs none, pass --resume ''"
        )
    return ScriptOptions(
        words,
        resume=args.resume,
        metric=args.metric,
        global_batch=args.global_batch,
        updates=args.updates,
        world_sizes=args.world_size,
        micro_batches=args.micro_batches,
        model_parallel=args.model_parallel,
        only=args.only,
        device=args.device,
        share_devices=args.share_devices,
        timeout=args.timeout,
        preload=args.preload,
    )


def _about_unknown(option: str) -> str:
    spelled = option.replace("_", "-")
    if spelled in ("--nproc-per-node", "--nproc"):
        return f"{option} is torchrun's: name the numbers of ranks to try with --world-size, as --world-size 2,3"
    if spelled in _TORCHRUN_OPTIONS:
        return f"{option} is torchrun's: leave it out, since torchcert starts all ranks itself, on this machine"
    return f"run has no option {option}: see torchcert run --help. The script's own options go after the script"


def report_path(arguments: list[str]) -> Path:
    """It can be told even if other options are wrong."""
    parser = argparse.ArgumentParser("torchcert run", add_help=False, allow_abbrev=False)
    add_report_argument(parser)
    own, _ = separate(arguments)
    return parser.parse_known_args(own)[0].report


def run(arguments: list[str]) -> int:
    own, _ = separate(arguments)
    if "-h" in own or "--help" in own:
        _parser().print_help()
        return 0
    path = report_path(arguments)
    # The folder is cleared first, so that bad usage leaves no old report. It is written last, so no run sees a report.
    with _stopped_by_signals(), folder.taken(path):
        options = parse(arguments)
        folder.require_usable(path, report.FILE)
        return _check(options, arguments, path)


def _check(options: ScriptOptions, arguments: list[str], path: Path) -> int:
    evidence = report.Evidence()

    def at_the_end(driver: ScriptDriver, result: Result) -> None:
        _ignore_signals()
        evidence.collect(driver, result)

    incomplete, is_bad_usage = None, False
    try:
        examine(options, at_the_end)
    except UsageError as error:
        if not evidence.runs:
            raise
        incomplete, is_bad_usage = str(error), evidence.result.verdict != "failed"  # a fault that was found stands
    except CannotRun as error:
        incomplete = str(error)
    except KeyboardInterrupt:
        incomplete = _INTERRUPTED
    except Exception:
        incomplete = f"a fault of torchcert's own:\n{traceback.format_exc().rstrip()}"
    _ignore_signals()

    verdict = evidence.result.verdict
    if incomplete == _INTERRUPTED or (incomplete is not None and verdict == "passed"):
        verdict = "incomplete"
    content = report.build(evidence, _script_name(options), arguments, verdict, incomplete)
    if evidence.result.properties and not is_bad_usage:
        print(evidence.result)
    if incomplete is not None:
        print(f"torchcert: {printable(incomplete)}", file=sys.stderr)
    try:
        page = folder.write_for_script(path, content, evidence.outputs)
        print(printable(f"report: {page}"))
    except OSError as error:
        print(printable(f"torchcert: cannot write the report to {path}: {error}"), file=sys.stderr)
        if verdict == "passed":
            content["verdict"] = "incomplete"
    print(report.verdict_line(content))
    if is_bad_usage:
        return 2
    return _EXIT_CODES[content["verdict"]]


def _script_name(options: ScriptOptions) -> str:
    if list(options.words[:1]) == ["-m"]:
        return " ".join(options.words[:2])
    return " ".join(options.words[:1])


@contextlib.contextmanager
def _stopped_by_signals() -> Iterator[None]:
    earlier = {number: signal.signal(number, _stop) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _stop(*_: Any) -> None:
    _ignore_signals()
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    """Once the check is ending, an interrupt must not cost the report or leave a process."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
