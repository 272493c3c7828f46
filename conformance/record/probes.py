"""What a run is asked to watch and to arrange. Importing this needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from .records import Precision


@dataclass(frozen=True)
class Probes:
    """The defaults give a natural run, which changes nothing."""

    controlled: bool = False  # remove what depends on the split by nature
    keeps_autocast: bool = False  # though the run is controlled
    freezes_buffers: bool = False  # each forward starts from the first one's buffers
    shifts_own_generators: bool = False  # those that the user's code has made give other numbers
    low_draws: bool = False  # a single random number is near 0, so that a rare branch is taken
    keeps_state: bool = False  # record all that a resume must bring back
    generators_from: tuple[Path, int] | None = None  # a record, and how many of its updates came before this run
    noise_seed: int | None = None  # add noise of the size of a rounding
    noise_precision: Precision = Precision()  # noqa: RUF009  (frozen)
    watches_precision: bool = False
    traces_update: int | None = None  # record the activations of this update, and their gradients
