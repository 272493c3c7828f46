"""Counts what a check compares, so that a case that looked at nothing is not taken for one that passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import Inapplicable, Mismatch


@dataclass
class Tally:
    """If nothing was compared because the implementation breaks another clause, `left_to` is that clause."""

    requirement: str = ""  # of the clause that is being checked
    comparisons: int = 0
    left_to: str = ""
    lacking: frozenset[str] = frozenset()  # the clauses whose features the check did without
    unrepeatable: str = ""  # torch's warning, if the judge used a kernel whose results vary


_open = [Tally()]


@contextmanager
def counting(requirement: str = "") -> Iterator[Tally]:
    """What is compared inside counts for this tally, and for no outer one."""
    _open.append(Tally(requirement))
    try:
        yield _open[-1]
    except Mismatch as mismatch:
        if warning := _open[-1].unrepeatable:
            raise Inapplicable(
                f"the judge does not repeat itself ({warning}), so it cannot judge: {mismatch}"
            ) from None
        raise
    finally:
        _open.pop()


def requirement() -> str:
    return _open[-1].requirement


def compared() -> None:
    _open[-1].comparisons += 1


def judge_varies(warning: str) -> None:
    """Tolerances assume that equal inputs give equal results, so from now on a difference shows nothing."""
    _open[-1].unrepeatable = warning


def went_without(owner: str) -> None:
    _open[-1].lacking |= {owner}


def nothing_compared(left_to: str = "") -> None:
    """The case did not reach the point of its clause. What was compared so far was set-up."""
    _open[-1].comparisons, _open[-1].left_to = 0, left_to
