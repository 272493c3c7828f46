"""What a run was asked to do."""

from dataclasses import dataclass
from pathlib import Path

from ..case import Case
from ..ranks.launcher import Placement

PROFILES = ("quick", "certify", "deep")
USUAL_WORLD_SIZES = (2, 3)
LARGEST_NEEDED = 4  # for a 2-D mesh, or two groups of two
USUAL_TIMEOUT = 60.0


@dataclass(frozen=True)
class Settings:
    impl: str = "reference"
    folder: str = "."  # where a module name is looked for first
    parts: tuple[str, ...] = ()  # none: all that it claims
    level: str = "strict"
    only: tuple[str, ...] = ()
    profile: str = "certify"
    seed: int = 0
    timeout: float | None = None
    placement: Placement = Placement()  # noqa: RUF009  (frozen)
    world_sizes: tuple[int, ...] = USUAL_WORLD_SIZES
    most_ranks: int = LARGEST_NEEDED
    jobs: int = 1
    known_failures: Path | None = None
    report: Path = Path("torchcert-report")

    def sizes_for(self, case: Case) -> list[int]:
        """The world sizes at which a case for several ranks runs. None, if the cap leaves it out."""
        chosen = [size for size in self.world_sizes if case.fits(size)]
        return chosen or [size for size in range(2, self.most_ranks + 1) if case.fits(size)][:1]
