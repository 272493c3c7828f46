"""A user's batch, as it is kept outside the workers. Importing this needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PickledBatch:
    """After `period` rows it repeats itself, if that is less than `rows`."""

    pickled: bytes
    rows: int
    period: int

    def tells_pieces_apart(self, pieces: int) -> bool:
        return (self.rows // pieces) % self.period != 0
