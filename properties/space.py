"""A space of cases, and how it is sampled so that every feature is reached by construction.

A space names its axes, each with its values. Every value of every axis is forced in turn, while Hypothesis draws the
rest. Its first example is the simplest one, so each feature is met alone and then in company.
"""

import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

from conformance.case import Case

Value = TypeVar("Value")

_UNFORCED = ("", None)
_UP_TO = [st.integers(0, most) for most in range(100)]
_GENERATE_ONLY = settings(
    database=None,
    derandomize=False,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


class Choose:
    """The draws of one case. The forced value is given the first time that its axis is asked for.

    All draws are small integers. Hypothesis mixes constants from whatever modules are loaded into larger numbers and
    into text, and then the cases would depend on where the suite runs.
    """

    def __init__(self, draw: st.DrawFn, axes: Mapping[str, Sequence[Any]], forced: tuple[str, Any]) -> None:
        self._draw, self.axes, self.forced = draw, axes, forced

    def __call__(self, axis: str) -> Any:
        if self.forced[0] != axis:
            return self.among(self.axes[axis])
        value, self.forced = self.forced[1], _UNFORCED
        return value

    def wants(self, axis: str) -> bool:
        """Whether a forced value still waits for this axis to be asked for."""
        return self.forced[0] == axis

    def rarely(self, axis: str, one_in: int = 4) -> Any:
        """Mostly the axis's first value."""
        return self(axis) if self.wants(axis) or self.chance(one_in) else self.axes[axis][0]

    def number(self, least: int, most: int) -> int:
        return least + self._draw(_UP_TO[most - least])

    def among(self, values: Sequence[Value]) -> Value:
        return values[self.number(0, len(values) - 1)]

    def chance(self, one_in: int = 2) -> bool:
        return self.number(1, one_in) == one_in

    def some(self, values: Sequence[Value], one_in: int = 2) -> list[Value]:
        return [value for value in values if self.chance(one_in)]


@dataclass(frozen=True)
class Space:
    """`each` is the number of cases for each value of each axis, in the profile `certify`.

    The `background` axes are another clause's subject. They are drawn, and not forced.
    """

    build: Callable[[Choose], Case]
    axes: Mapping[str, Sequence[Any]]
    each: int = 2
    background: Container[str] = ()

    def strategy(self, forced: tuple[str, Any] = _UNFORCED) -> st.SearchStrategy[Case]:
        return _cases(self, forced)

    def sample(self, label: str, factor: int) -> Iterator[Case]:
        for axis, values in self.axes.items():
            for index, value in enumerate(() if axis in self.background else values):
                yield from _examples(self.strategy((axis, value)), self.each * factor, f"{label} {axis} {index}")


@st.composite
def _cases(draw: st.DrawFn, space: Space, forced: tuple[str, Any]) -> Case:
    choose = Choose(draw, space.axes, forced)
    case = space.build(choose)
    assert choose.forced is _UNFORCED, f"the case {case} does not have the feature {forced}"
    return case


def _examples(strategy: st.SearchStrategy[Case], count: int, label: str) -> list[Case]:
    found: list[Case] = []
    search = settings(_GENERATE_ONLY, max_examples=count)(given(case=strategy)(_keep))
    seed(zlib.crc32(label.encode()))(search)(found)
    return found


# Hypothesis parses the source of a test, decorators included, at each of our thousands of calls. So this one is bare.
def _keep(found: list[Case], case: Case) -> None:
    found.append(case)
