"""How many failures a clause can afford. It counts and does not time, so that every run tries the same cases."""

from dataclasses import dataclass

from conformance.errors import Failure

# In cases that pass.
_AT_FIRST = 32
_COSTLY = 8  # new processes, or the noisy runs that the trainer's judge makes before it calls a difference wrong
_CHEAP = 2


@dataclass
class Allowance:
    """Each case adds to it, so that the cases that are tried reach to the last, however many fail."""

    left: int = _AT_FIRST

    def admits_next(self) -> bool:
        self.left += 1
        return self.left > 0

    def charge(self, failure: Failure, ranks: int, times: int) -> None:
        """An exception in one process costs nothing. On several ranks it costs their group, and often the workers."""
        if failure.settled and failure.kind == "error":
            self.left -= times * _CHEAP
        elif ranks > 1 or failure.settled or failure.kind in ("crash", "hang"):
            self.left -= times * _COSTLY
