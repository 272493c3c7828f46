"""What a run was asked to do. Every way to start one builds these, so they are validated here alone."""

from dataclasses import dataclass
from pathlib import Path

from conformance import limits
from conformance.clauses.case import Case
from conformance.errors import UsageError
from conformance.loading.implementation import PARTS
from conformance.ranks.launcher import Placement

LEVELS = ("core", "strict")
PROFILES = ("quick", "certify", "deep")
USUAL_WORLD_SIZES = (2, 3)
LARGEST_NEEDED = 4  # for a 2-D mesh, or two groups of two
USUAL_TIMEOUT = 60.0
WORKER_MODULES = ("conformance.runner.execution",)  # for a launcher to import, so that each worker need not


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
    preload: tuple[str, ...] = ()
    known_failures: Path | None = None
    report: Path = Path("torchcert-report")
    job_size: int | None = None  # of a torchrun job, whose ranks may be on several machines
    machine_ranks: int | None = None  # of those, how many are on the first machine
    shared_folder: Path | None = None  # one that all machines see

    def __post_init__(self) -> None:
        limits.require_text("impl", self.impl)
        limits.require_text("folder", self.folder)
        for part in self.parts:
            limits.require_choice("a part", part, PARTS)
        for glob in self.only:
            limits.require_text("a glob of only", glob)
        for module in self.preload:
            if not all(map(str.isidentifier, module.split("."))):
                raise UsageError(f"preload takes the name of a module, as megatron.core, not {module!r}")
        limits.require_choice("level", self.level, LEVELS)
        limits.require_choice("profile", self.profile, PROFILES)
        limits.require_count("seed", self.seed, -(2**63), 2**63 - 1)
        limits.require_count("jobs", self.jobs, 1, limits.MOST_JOBS)
        if self.timeout is not None:
            limits.require_timeout("timeout", self.timeout)
        for size in (*self.world_sizes, self.most_ranks):
            limits.require_count("a world size", size, 2, self.job_size or limits.MOST_RANKS)
        _require_placement(self.placement)
        if self.shared_folder is not None and not self.shared_folder.is_dir():
            raise UsageError(f"the shared folder {self.shared_folder} is no folder that exists")

    @property
    def sizes_left_out(self) -> list[int]:
        return [size for size in USUAL_WORLD_SIZES if size not in self.world_sizes]

    @property
    def most_ranks_with_folder(self) -> int:
        """Without a shared folder, a case that needs one keeps to the first machine."""
        if self.shared_folder or not self.machine_ranks:
            return self.most_ranks
        return min(self.most_ranks, self.machine_ranks)

    def sizes_for(self, case: Case) -> list[int]:
        """The world sizes at which a case runs. Empty if it needs more ranks than the run may use.

        They are those of `world_sizes` that it fits. If it fits none of them, it runs at the first size that it does.
        """
        most = self.most_ranks
        if case.uses_folder:
            most = self.most_ranks_with_folder
        possible = []
        for size in (*range(2, most + 1), case.least_ranks):
            if case.fits(size) and max(case.stages(size)) <= most:
                possible.append(size)
        requested = [size for size in self.world_sizes if size in possible]
        return requested or possible[:1]


def _require_placement(placement: Placement) -> None:
    """Check the types alone. Only a worker imports torch, and can tell whether the device and the backend exist."""
    limits.require_text("device", placement.device)
    if ":" in placement.device:
        raise UsageError(f"device takes a type, as cuda, not {placement.device!r}: each rank picks its own card")
    if placement.backend is not None:
        limits.require_text("backend", placement.backend)
    if not isinstance(placement.shared, bool):
        raise UsageError(f"shared must be True or False, not {placement.shared!r}")
