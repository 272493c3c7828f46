"""The GPU gate, for any CI system. It is green only if every clause of the named parts ran on the device and passed.

Options that are not listed here go to `torchcert certify`.
"""

import argparse
import html
import os
import sys
from pathlib import Path

from torchcert.launch import prefer_own_packages

prefer_own_packages()

from conformance import cli
from conformance.cli import certify
from conformance.errors import UsageError
from conformance.reports import answers, folder, grouping, streams, terminal, wording
from conformance.verdict import certificate

_REFUSED = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--impl", required=True, help="a .py path, a module or a bundled name")
    parser.add_argument("--part", required=True, action="append", help="a part that it must claim; repeatable")
    parser.add_argument("--device", default="cuda", help="default: cuda")
    parser.add_argument("--allow-partial", action="store_true", help="accept the verdict partial, as on two GPUs")
    parser.add_argument(
        "--summary", type=Path, default=os.environ.get("GITHUB_STEP_SUMMARY"), help="Markdown to append to"
    )
    certify.add_report_argument(parser)
    return parser


def summary(result: certificate.Certificate | None, code: int) -> str:
    """The job summary, in Markdown. All text that came from the implementation is escaped, in one `<pre>` block."""
    heading = "## torchcert gate: green\n\n"
    if code != 0:
        heading = f"## torchcert gate: red (exit {code})\n\n"
    if result is None:
        return f"{heading}There is no certificate. The log has the cause.\n"
    header, *rows = wording.tally(result)
    table = ""
    for row in (header, ["---"] * len(header), *rows):
        table += f"| {' | '.join(map(str, row))} |\n"
    failures = map(terminal.describe_group, grouping.groups(result, certificate.unexcused))
    stale = [f"{clause['id']}: {wording.STALE}" for clause in result["clauses"] if clause.get("stale")]
    opening = "\n".join([wording.verdict_line(result), *answers.lines(result)])
    text = "\n\n".join([opening, *wording.caveats(result), *stale, *failures])
    return f"{heading}{table}\n<pre>{html.escape(text)}</pre>\n"


def main(arguments: list[str]) -> int:
    with streams.guarded():
        try:
            with certify.report_folder(arguments):  # held until the certificate is read, so that it is this run's
                return _gate(arguments)
        except UsageError as error:
            print(f"gate: {error}", file=sys.stderr)
            return 2


def _gate(arguments: list[str]) -> int:
    args, others = _parser().parse_known_args(arguments)
    chosen = [f"--impl={args.impl}", f"--device={args.device}", f"--report={args.report}"]
    code = cli.main(["certify", *chosen, *(f"--part={part}" for part in args.part), *others])
    result = None
    if folder.is_ours(args.report / certificate.FILE):
        result = certificate.read(args.report)
    if result and result["verdict"] == "partial" and not args.allow_partial:
        print("gate: the run was narrowed, and the gate accepts that only with --allow-partial", file=sys.stderr)
        code = _REFUSED
    if args.summary:
        try:
            with args.summary.open("a", encoding="utf-8") as file:
                file.write(summary(result, code))
        except OSError as error:  # the exit code is the verdict, with or without it
            print(f"gate: cannot write the summary: {error}", file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
