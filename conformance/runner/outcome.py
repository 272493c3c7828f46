"""What came of running one clause."""

from dataclasses import dataclass, field

from ..case import Case
from ..errors import Failure


@dataclass(frozen=True)
class Trial:
    case: Case
    world_size: int


@dataclass
class Outcome:
    """`witness` is what shows the failure in fresh processes: one trial, unless the fault needs a history."""

    id: str
    cases: int = 0
    cases_on_ranks: int = 0
    inapplicable: int = 0
    left_out: int = 0
    world_sizes: list[int] = field(default_factory=list)
    digest: str = ""
    seconds: float = 0.0
    failure: Failure | None = None
    witness: list[Trial] = field(default_factory=list)
    not_run: str = ""  # why it could not be judged
