"""What a workload is given, what it sets up, and what is measured of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Call = Callable[[], object]


@dataclass(frozen=True)
class BenchSettings:
    impl: str
    device: str
    out: Path
    tiny: bool
    rounds: int | None
    timeout: float


@dataclass
class Lineup:
    """`contenders` maps a name to a function that sets it up and returns the call to be timed.

    `memory` says what the peak covers: set-up and the first calls, or a single call. With None, nothing runs but the
    timed calls. With `state_bytes`, the memory figure is a share of that, rather than of another contender's peak.
    """

    contenders: dict[str, Callable[[], Call]]
    memory: Literal["life", "call"] | None = "life"
    state_bytes: int | None = None
    facts: dict[str, object] = field(default_factory=dict)


@dataclass
class Measurement:
    """By contender. Times at the same index are from the same round."""

    seconds: dict[str, list[float]]
    peak_bytes: dict[str, int]
    state_bytes: int | None
    facts: dict[str, object]
