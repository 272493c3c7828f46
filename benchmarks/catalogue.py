"""Every workload and its targets. Builders go by name, so that only workers import torch."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.errors import UsageError

# The contenders. LINEAR is the implementation itself, as ten optimizers with a tenth of the parameters each.
OWN, PYTORCH, BASELINE, LINEAR, UNIT = "implementation", "pytorch", "baseline", "linear", "two-rank test"
TORCHRUN = "torchrun"
ALGORITHMS = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop")


@dataclass(frozen=True)
class Workload:
    id: str
    part: str | None  # None suits every implementation
    builder: str  # in `workloads`; takes the settings and `arguments`, and returns a `Lineup`
    arguments: tuple[object, ...] = ()
    against: str = BASELINE  # the contender that targets and limits refer to
    time_target: float | None = None
    memory_target: float | None = None
    rounds: int = 60  # a multiple of 6 gives every order of three contenders equally often
    world_size: int = 1
    slow: bool = False

    @property
    def targets(self) -> dict[str, float | None]:
        """By figure id. Memory is a figure only where it has a target."""
        targets = {f"{self.id}.time": self.time_target}
        if self.memory_target is not None:
            targets[f"{self.id}.memory"] = self.memory_target
        return targets


_NAMED = "named_optimizer"
_CLOSE_TO_LINEAR = 1.5  # quadratic growth gives 10
_NO_SECOND_COPY = 0.1  # of the state's size: room to stage a few tensors

WORKLOADS = (
    Workload("named.step", _NAMED, "named:step", time_target=1.03, rounds=120),
    Workload("named.load.1000", _NAMED, "named:load", (1_000,), PYTORCH, rounds=18),
    Workload("named.load.10000", _NAMED, "named:load", (10_000,), PYTORCH, 1 / 5, _NO_SECOND_COPY, rounds=6),
    Workload("named.load.growth", _NAMED, "named:load_growth", (), LINEAR, _CLOSE_TO_LINEAR, _NO_SECOND_COPY, rounds=6),
    Workload("named.save.10000", _NAMED, "named:save", (10_000,), PYTORCH, 1.05, 0, rounds=18),
    Workload("named.save.growth", _NAMED, "named:save_growth", (), LINEAR, _CLOSE_TO_LINEAR, 0, rounds=12),
    *(
        Workload(f"functional.{name.lower()}", "functional", "functional:step", (name,), PYTORCH, 1.05)
        for name in ALGORITHMS
    ),
    Workload("replicate.step", "replicate", "replicate:step", (), BASELINE, 1.03, 1.03, rounds=120, world_size=2),
    Workload("trainer.step", "trainer", "trainer:step", (), BASELINE, 1.05, rounds=120, world_size=2),
    Workload("check-training.first", None, "check_training:run", (False,), UNIT, 4, rounds=4, slow=True),
    Workload("check-training.later", None, "check_training:run", (True,), UNIT, 2, rounds=4, slow=True),
    Workload("run.small", None, "run_script:run", ("small",), TORCHRUN, 8, rounds=2, slow=True),
    Workload("run.transformers", None, "run_script:run", ("transformers",), TORCHRUN, 8, rounds=2, slow=True),
    Workload("certify.trainer", "trainer", "certify:run", ("certify", "trainer"), UNIT, 10, rounds=2, slow=True),
    Workload("certify.quick", None, "certify:run", ("quick",), UNIT, 4, rounds=2, slow=True),
    Workload("certify.full", None, "certify:run", ("certify",), UNIT, 30, rounds=2, slow=True),
)


def select(globs: Sequence[str], slow: bool) -> list[Workload]:
    offered = [workload for workload in WORKLOADS if slow or not workload.slow]
    ids = [workload.id for workload in offered]
    chosen = set()
    for glob in globs or ["*"]:
        matched = fnmatch.filter(ids, glob)
        if not matched:
            message = f"--only {glob!r} matches none of {', '.join(ids)}"
            if not slow:
                message += " (--slow adds whole commands)"
            raise UsageError(message)
        chosen.update(matched)
    return [workload for workload in offered if workload.id in chosen]
