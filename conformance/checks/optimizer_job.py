"""What the optimizer check sends to its workers, and what they answer. Importing this needs no torch."""

import itertools
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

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

    def __str__(self) -> str:
        words = [
            "one group" if self.one_group else "two groups",
            "no scheduler" if self.no_scheduler else "a scheduler",
        ]
        extras = ("a closure", "create_graph=True", "sparse gradients", "2-D parameters only")
        return ", ".join([*words, *itertools.compress(extras, astuple(self))])


def concessions_to_try() -> list[Concessions]:
    """Those with the fewest concessions first."""
    choices = sorted(itertools.product((True, False), repeat=len(astuple(Concessions()))), key=sum)
    return [
        concessions
        for concessions in itertools.starmap(Concessions, choices)
        if not (concessions.sparse and concessions.create_graph)
    ]


@dataclass(frozen=True)
class Job:
    """One optimizer in one dtype. The runs leave what they saw in `folder`."""

    target: Target
    options: dict[str, Any]
    dtype: str
    steps: int
    folder: Path
    concessions: Concessions = Concessions()

    @property
    def pauses(self) -> tuple[int, int]:
        """Odd, to fall between the refreshes of a preconditioner. After one step, lazy state may be half made."""
        return self.steps // 2 | 1, 1


@dataclass
class Resumed:
    """The first difference from the uninterrupted run in the weights and in `state_dict()`.

    `soon` is the saved state that differs at the first look after the load, and `lasting` all that does at the end.
    """

    weights: str
    state: str
    soon: dict[str, str]
    lasting: dict[str, str]
