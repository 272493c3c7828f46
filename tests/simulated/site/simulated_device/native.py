"""The functions of the compiled library."""

import ctypes
import os

CARDS = int(os.environ["SIMULATED_CARDS"])
_library = ctypes.CDLL(os.environ["SIMULATED_LIBRARY"])


def start():
    _library.sim_start(CARDS)


def fail_later():
    """Act as after a kernel that failed: from now on, each wait for a card raises."""
    _library.sim_fail_later()


def warn_of_variation():
    """Act as a kernel whose results vary, and which says so only once in a process."""
    _library.sim_warn_of_variation()


def register(operator, key, kernel):
    name, _, overload = operator.partition(".")
    _library.sim_register(*(text.encode() for text in (name, overload, key, kernel)))
