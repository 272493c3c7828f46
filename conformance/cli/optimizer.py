"""`torchcert optimizer MODULE:CLASS`"""

import argparse
import ast
import re
import textwrap
from typing import Any

from conformance.checks.optimizer import DTYPES, KNOWN_DTYPES, STEPS, TIMEOUT, check_each_dtype
from conformance.errors import CannotRun, UsageError
from conformance.result import Result
from conformance.text import printable

_EXIT_CODES = {"passed": 0, "failed": 1, "incomplete": 3}
_CONSTANTS = {"true": True, "false": False, "none": None}  # as a string, "false" would be true


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("optimizer", metavar="MODULE:CLASS", help="as torch.optim:AdamW or my_file.py:build; a function will do")
    add("-o", "--option", action="append", default=[], metavar="NAME=VALUE", help="for the constructor; repeatable")
    add("--dtype", action="append", choices=KNOWN_DTYPES, help=f"repeatable (default: {' and '.join(DTYPES)})")
    add("--steps", type=int, default=STEPS, help="the length of a run (default: %(default)s)")
    add("--world-size", type=int, metavar="N", help="ranks in a process group (default: none, unless it needs one)")
    add("--save-every", type=int, default=1, metavar="N", help="a save is allowed only after each N-th step")
    add("--independent-groups", action="store_true", help="fail if a group does not move as it would alone")
    add("--device", default="cpu", help="a device type (default: %(default)s)")
    add("--timeout", type=float, default=TIMEOUT, help="seconds for one phase of the check (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    options = dict(map(_option, args.option))
    settings = {name: getattr(args, name) for name in ("world_size", "save_every", "independent_groups")}
    dtypes = args.dtype or DTYPES
    result = Result()
    try:
        for one in check_each_dtype(args.optimizer, options, dtypes, args.steps, args.device, args.timeout, settings):
            print(_describe(one), flush=True)
            result.properties |= one.properties
    except (CannotRun, KeyboardInterrupt) as error:
        verdict = "failed" if result.verdict == "failed" else "incomplete"
        print(printable(f"{verdict}: {args.optimizer}: {str(error) or 'interrupted'}"))
        return _EXIT_CODES[verdict]
    print(printable(f"{result.verdict}: {args.optimizer} on {args.device}"))
    return _EXIT_CODES[result.verdict]


def _describe(result: Result) -> str:
    """The result of one dtype, with the command's word for its verdict."""
    ((dtype, entry),) = result.properties.items()
    lines = [f"{dtype}: {result.verdict}: {entry.text}"]
    lines += [note.removeprefix(f"{dtype}: ") for note in result.notes]
    return textwrap.indent(printable("\n".join(lines)), "    ").lstrip()


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if not name.isidentifier() or not value:
        raise UsageError(f"--option {text} is not NAME=VALUE, as lr=0.01")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if re.fullmatch(r"[A-Za-z_][\w-]*", value):
            return name, _CONSTANTS.get(value.lower(), value)
        raise UsageError(
            f"--option {text}: the value is neither a Python literal nor a word. "
            "For other values, write a function that builds the optimizer, and check that"
        ) from None
