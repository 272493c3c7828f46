"""Runs Python with the device `sim`: python -m tests.simulated [--cards N] -m conformance certify --device sim"""

import os
import sys

from . import build

arguments, cards = sys.argv[1:], 4
if arguments[:1] == ["--cards"]:
    arguments, cards = arguments[2:], int(arguments[1])
if not build.has_compiler():
    sys.exit(f"the simulated device needs a C++20 compiler, and there is no {build.COMPILER}: install one, or set CXX")
os.execve(sys.executable, [sys.executable, *arguments], os.environ | build.variables(cards))
