"""What the optimizer check sends to its workers, and what they answer. Importing this needs no torch."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, Self

from conformance.errors import UsageError
from conformance.limits import require_count

Target = str | Callable[..., Any]


@dataclass(frozen=True)
class Concessions:
    """The concessions that an optimizer needs. With none it gets two groups, a scheduler and a bare `step()`."""

    closure: bool = False
    create_graph: bool = False
    sparse: bool = False
    matrices_only: bool = False
    one_group: bool = False
    no_scheduler: bool = False

    def describe(self, takes_model: bool) -> str:
        given = "the model" if takes_model else "one group" if self.one_group else "two groups"
        extras = ("a closure", "create_graph=True", "sparse gradients", "2-D parameters only")
        scheduler = "no scheduler" if self.no_scheduler else "a scheduler"
        return ", ".join([given, scheduler, *itertools.compress(extras, astuple(self))])


def concessions_to_try() -> list[Concessions]:
    """Those with the fewest concessions first."""
    choices = sorted(itertools.product((True, False), repeat=len(astuple(Concessions()))), key=sum)
    return [
        concessions
        for concessions in itertools.starmap(Concessions, choices)
        if not (concessions.sparse and concessions.create_graph)
    ]


@dataclass(frozen=True)
class Settings:
    """What the user says about the optimizer. With no `world_size`, it gets a process group only if it needs one."""

    world_size: int | None = None
    save_every: int = 1
    independent_groups: bool = False

    @classmethod
    def parse(cls, given: object) -> Self:
        known = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping):
            raise UsageError(f"the settings are a {type(given).__name__}: pass a dict, and options by keyword")
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"there is no setting {unknown[0]!r}, only {', '.join(known)}: pass options by keyword")
        settings = cls(**given)
        require_count("save_every", settings.save_every, 1)
        if settings.world_size is not None:
            require_count("world_size", settings.world_size, 1)
        if not isinstance(settings.independent_groups, bool):
            raise UsageError(f"independent_groups is {settings.independent_groups!r}: give True or False")
        return settings


@dataclass(frozen=True)
class Job:
    """One optimizer in one dtype. The runs leave what they saw in `folder`."""

    target: Target
    options: dict[str, Any]
    dtype: str
    steps: int
    settings: Settings
    folder: Path
    concessions: Concessions = Concessions()

    @property
    def pauses(self) -> tuple[int, int]:
        """Odd, to fall between the refreshes of a preconditioner. After one step, lazy state may be half made."""
        every = self.settings.save_every
        return (self.steps // every // 2 | 1) * every, every


@dataclass
class Resumed:
    """The first difference from the uninterrupted run in the weights and in `state_dict()`.

    `soon` is the saved state that differs at the first look after the load, and `lasting` all that does at the end.
    """

    weights: str
    state: str
    soon: dict[str, str]
    lasting: dict[str, str]


@dataclass
class Coupling:
    """How one group's steps depend on the other's, or why that is not known. Both are empty for independent groups."""

    found: str = ""
    untested: str = ""
