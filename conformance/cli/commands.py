"""The list of commands, and the exit codes of those that end early."""

import argparse
import contextlib
import sys
import traceback
import warnings
from pathlib import Path

from conformance import __version__
from conformance.errors import CannotRun, UsageError
from conformance.reports import comparison, streams
from conformance.text import printable
from conformance.verdict import certificate

from . import certify, launching, optimizer, run


def _clauses(args: argparse.Namespace) -> int:
    from conformance.parts import catalogue
    from conformance.reports import specification

    clauses = catalogue.CLAUSES.values()
    if args.id:
        print(specification.explanation(catalogue.find(args.id)))
    elif args.markdown:
        print(specification.markdown(clauses))
    else:
        print(specification.listing(clauses))
    return 0


def _compare(args: argparse.Namespace) -> int:
    changes = comparison.changes(certificate.read(args.before), certificate.read(args.after))
    print("\n".join(changes) or "no change")
    return 0


def _known_failures(args: argparse.Namespace) -> int:
    from conformance.verdict.known_failures import starting_file

    text = starting_file(certificate.read(args.certificate))
    if args.output is None:
        print(text, end="")
        return 0
    try:
        with args.output.open("x", encoding="utf-8") as file:  # never over reasons that someone wrote
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {args.output}: {error.strerror}") from None
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchcert", description="Certify parts of distributed training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"torchcert {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, perform: object, purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.set_defaults(run=perform)
        return subparser

    commands.add_parser("run", help=run.PURPOSE)  # only listed here: argparse cannot tell where the script begins
    certify.add_arguments(command("certify", launching.run, "check an implementation against the clauses"))
    clauses = command("clauses", _clauses, "list the clauses, or explain one")
    clauses.add_argument("id", nargs="?", metavar="ID")
    clauses.add_argument("--markdown", action="store_true", help="print the specification page")
    optimizer.add_arguments(command("optimizer", optimizer.run, "check that an optimizer resumes exactly"))
    compare = command("compare", _compare, "show what changed between two certificates")
    for name in ("before", "after"):
        compare.add_argument(name, type=Path, help="a certificate, or its report folder")
    known = command("known-failures", _known_failures, "write a starting known-failures file from a certificate")
    known.add_argument("certificate", type=Path, help="a certificate, or its report folder")
    known.add_argument("--output", "-o", type=Path, metavar="FILE", help="a new file (default: standard output)")
    return parser


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    # Whatever PYTHONWARNINGS says: the warnings here are torch's and pytest's, and none is about the implementation.
    with streams.guarded() as output, warnings.catch_warnings(action="ignore"):
        code = _perform(arguments)
    # The exit code of a check is its verdict. Any other command has only its output to give.
    is_check = arguments[:1] in (["run"], ["certify"], ["optimizer"])
    if output.lost and code == 0 and not is_check:
        return 3
    return code


def _perform(arguments: list[str]) -> int:
    try:
        if arguments[:1] == ["run"]:
            return run.run(arguments[1:])
        with contextlib.ExitStack() as stack:
            if arguments[:1] == ["certify"]:
                stack.enter_context(certify.report_folder(arguments[1:]))
            args = _parser().parse_args(arguments)
            return args.run(args)
    except (UsageError, CannotRun) as error:
        print(f"torchcert: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3
    except KeyboardInterrupt:
        return 3
    except Exception:  # exit 1 would blame the implementation
        traceback.print_exc()
        return 3
