"""`torchcert run` for the GitHub action, whose inputs are strings. It also writes the job summary."""

import html
import os
import shlex
import sys
from pathlib import Path

from torchcert.launch import prefer_own_packages

prefer_own_packages()

from conformance import cli
from conformance.cli import run
from conformance.reports import folder
from conformance.reports.script import report
from conformance.result import PropertyResult, Result


def summary(content: report.Report, code: int) -> str:
    """In Markdown. All text that came from the script is escaped, in one `<pre>` block."""
    heading = "## torchcert run: green\n\n"
    if code != 0:
        heading = f"## torchcert run: red (exit {code})\n\n"
    if not content:
        return f"{heading}There is no report. The log has the cause.\n"
    properties = {name: PropertyResult(**one) for name, one in content["properties"].items()}
    parts = [report.verdict_line(content), str(Result(properties, content["notes"], content["arranged"]))]
    if content["incomplete"]:
        parts.append(content["incomplete"])
    text = "\n\n".join(parts)
    return f"{heading}<pre>{html.escape(text)}</pre>\n"


def main(line: str, report_folder: str) -> int:
    """`line` is split into words as a shell would split it, but nothing in it is expanded."""
    try:
        arguments = [f"--report={report_folder}", *shlex.split(line.replace("\\\n", ""))]
    except ValueError as error:
        print(f"torchcert: the input run cannot be split into words: {error}", file=sys.stderr)
        return 2
    code = cli.main(["run", *arguments])
    summary_file = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary_file:
        try:
            with Path(summary_file).open("a", encoding="utf-8") as file:
                file.write(summary(folder.read_for_script(run.report_path(arguments)), code))
        except OSError as error:  # the exit code is the verdict, with or without it
            print(f"torchcert: cannot write the summary: {error}", file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
