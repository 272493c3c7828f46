"""Limits the time that a clause which has already failed spends on further failures.

A failure is slower than a pass, since it may need new processes. The budget counts cases and not seconds, so every
run tries the same ones. Its unit is the cost of one case that passes.
"""

from dataclasses import dataclass

from conformance.errors import Failure

_INITIAL_BUDGET = 32
_HIGH_COST = 8  # new processes, or the noisy runs that the trainer's judge makes before it calls a difference wrong
_LOW_COST = 2


@dataclass
class FailureBudget:
    left: int = _INITIAL_BUDGET

    def admits_next_case(self) -> bool:
        """Each case adds one, even if it is skipped. So the cases that run are spread over the whole list."""
        self.left += 1
        return self.left > 0

    def charge(self, failure: Failure, ranks: int, failed_runs: int) -> None:
        """An exception in one process is free. On several ranks it costs a new process group, and often new workers."""
        if failure.settled and failure.kind == "error":
            self.left -= failed_runs * _LOW_COST
        elif ranks > 1 or failure.settled or failure.kind in ("crash", "hang"):
            self.left -= failed_runs * _HIGH_COST
