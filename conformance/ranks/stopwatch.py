"""Measures a wait without the time for which this process was suspended, as by Ctrl-Z."""

import time

SLICE_SECONDS = 0.5  # the longest that a caller may wait between two readings
_LONGEST_GAP = 4 * SLICE_SECONDS


class Stopwatch:
    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, _LONGEST_GAP)
        self._last = now
        return self._seconds
