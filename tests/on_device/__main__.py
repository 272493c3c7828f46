"""Runs the project's checks on a device, step by step, and leaves one folder of results. It needs no network.

Options that are not listed here go to the gate.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from . import carried, results, steps


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.on_device", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--device", default="cuda", help="default: cuda")
    add("--step", action="append", metavar="GLOB", help="as 'reference.*'; repeatable (default: all)")
    add("--out", type=Path, default=Path("device-results"), metavar="FOLDER", help="default: %(default)s")
    add("--limit", type=float, default=540, metavar="SECONDS", help="for one step (default: %(default)s)")
    add("--reduced", action="store_true", help="only pinned cases, and benchmarks of toy size")
    add("--list", action="store_true", help="print the steps' names")
    add("--pack", action="store_true", help=f"with a network: fetch what that machine lacks into {carried.FOLDER.name}")
    options, for_gate = parser.parse_known_args()
    if options.pack:
        return carried.pack()
    out = options.out.absolute()
    commands = steps.commands(options.device, out, options.reduced, for_gate)
    for glob in options.step or ():
        if not any(fnmatchcase(name, glob) for name in commands):
            parser.error(f"--step {glob} matches none of {', '.join(commands)}")
    chosen = [name for name in commands if any(fnmatchcase(name, glob) for glob in options.step or ["*"])]
    if options.list:
        print(*chosen, sep="\n")
        return 0
    for name in chosen:
        results.forget(out / name)
    outcomes = set()
    for name in chosen:
        result = results.run(commands[name], out / name, steps.environment(options.device), options.limit)
        results.summarise(out, commands)
        print(f"{name:<28}{result['outcome']:<12}{result['seconds']:>5} s  {result['last_line']}", flush=True)
        outcomes.add(result["outcome"])
    print(f"Results: {out / results.SUMMARY}")
    return 1 if "failed" in outcomes else 0 if outcomes == {"passed"} else 3


sys.exit(main())
