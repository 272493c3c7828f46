"""What the optimizer check sends to its workers, and what they answer. Importing this needs no torch."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from conformance.errors import UsageError
from conformance.limits import require_count
from conformance.training.driver import Plan

Target = str | Callable[..., Any]
LostState = dict[str, str]  # how each piece of state differs, by its path


@dataclass(frozen=True)
class OptimizerRequirements:
    """What an optimizer needs in order to train. With none it gets two groups, a scheduler and a bare `step()`."""

    closure: bool = False
    create_graph: bool = False
    sparse: bool = False
    matrices_only: bool = False
    one_group: bool = False
    no_scheduler: bool = False

    def describe(self, takes_model: bool) -> str:
        if takes_model:
            entries = ["the model"]
        elif self.one_group:
            entries = ["one group"]
        else:
            entries = ["two groups"]
        entries.append("no scheduler" if self.no_scheduler else "a scheduler")
        if self.closure:
            entries.append("a closure")
        if self.create_graph:
            entries.append("create_graph=True")
        if self.sparse:
            entries.append("sparse gradients")
        if self.matrices_only:
            entries.append("2-D parameters only")
        return ", ".join(entries)


def requirements_to_try() -> list[OptimizerRequirements]:
    """All combinations, those with the fewest requirements first."""
    combinations = itertools.product((True, False), repeat=len(fields(OptimizerRequirements)))
    candidates = []
    for flags in sorted(combinations, key=sum):
        requirements = OptimizerRequirements(*flags)
        if not (requirements.sparse and requirements.create_graph):
            candidates.append(requirements)
    return candidates


@dataclass(frozen=True)
class OptimizerSettings:
    """What the user says about the optimizer. With no `world_size`, it gets a process group only if it needs one."""

    world_size: int | None = None
    save_every: int = 1
    independent_groups: bool = False

    @classmethod
    def parse(cls, given: object) -> Self:
        known = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping):
            raise UsageError(f"the settings are a {type(given).__name__}: pass a dict, and options by keyword")
        for name in given:
            if name not in known:
                raise UsageError(f"there is no setting {name!r}, only {', '.join(known)}: pass options by keyword")
        settings = cls(**given)
        require_count("save_every", settings.save_every, 1)
        if settings.world_size is not None:
            require_count("world_size", settings.world_size, 1)
        if not isinstance(settings.independent_groups, bool):
            raise UsageError(f"independent_groups is {settings.independent_groups!r}: give True or False")
        return settings


@dataclass(frozen=True)
class OptimizerTask:
    """One optimizer in one dtype."""

    target: Target
    options: dict[str, Any]
    dtype: str
    steps: int
    settings: OptimizerSettings
    requirements: OptimizerRequirements = OptimizerRequirements()

    @property
    def early_save(self) -> int:
        """The first step after which it may save. Lazy state may be only half made by then."""
        return self.settings.save_every

    @property
    def late_save(self) -> int:
        """About half way, after an odd number of updates, so as to fall between the refreshes of a preconditioner."""
        updates = self.steps // self.settings.save_every // 2
        if updates % 2 == 0:
            updates += 1
        return updates * self.settings.save_every

    @property
    def last_possible_save(self) -> int:
        return self.steps - self.steps % self.settings.save_every


@dataclass(frozen=True)
class OptimizerPlan(Plan):
    other_hash_seed: bool = False  # the one that restarts have, for a run that is none
    skips_load: bool = False  # a restart that gets the weights and the scheduler back, and not the optimizer


@dataclass
class ResumedState:
    """How a resumed run's state differs from the uninterrupted run's.

    Attributes:
        first_difference: In `state_dict()`, in words. Empty if there is none.
        first_state_dict: All that differs in the first `state_dict()` after the load.
        final_attributes: All that differs in the optimizer's attributes after the last step.
    """

    first_difference: str
    first_state_dict: LostState
    final_attributes: LostState


@dataclass
class Coupling:
    """How one group's steps depend on the other's, or why that is not known. Both are empty for independent groups."""

    found: str = ""
    untested: str = ""
