"""`python -m tests.faults [GLOB ...]` plants each fault in turn and prints the catch rate. Exit 1 if one survives.

A fault counts as caught only by the clause that it violates.
"""

import sys
import tempfile
from fnmatch import fnmatch

from .catalogue import FAULTS
from .hunt import blamed


def main(globs):
    faults = [f for f in FAULTS.values() if any(fnmatch(f.name, glob) or fnmatch(f.clause, glob) for glob in globs)]
    if not faults:
        sys.exit(f"no fault's name or clause matches {globs}")
    caught = set()
    for fault in faults:
        with tempfile.TemporaryDirectory() as folder:
            clause, failure = blamed(fault.plant(folder), fault.clause)
        caught |= {fault.name} if clause == fault.clause else set()
        verdict = "caught" if clause == fault.clause else f"ONLY BY {clause}" if clause else "SURVIVED"
        how = f"{failure.kind}: {failure.message[:80]!r}" if failure else ""
        print(f"{verdict:<8} {fault.name:<46} {fault.clause}", how, flush=True)
    for label, share in (("blind", [fault for fault in faults if fault.blind]), ("all", faults)):
        print(f"{label}: caught {sum(fault.name in caught for fault in share)} of {len(share)}")
    return int(len(caught) < len(faults))


sys.exit(main(sys.argv[1:] or ["*"]))
