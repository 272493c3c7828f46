"""Counts what a check compares, so that a case that looked at nothing is not taken for one that passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from conformance.errors import Inapplicable, Mismatch


@dataclass
class Tally:
    """`missed` are the clauses whose point the case did not reach, and `left_to` one whose breach is the reason."""

    comparisons: int = 0
    missed: frozenset[str] = frozenset()
    left_to: str = ""
    lacking: frozenset[str] = frozenset()  # the clauses whose features the check did without
    refused: bool = False  # whether the implementation refused something that it may
    refused_for: frozenset[str] = frozenset()  # the clauses whose feature was the only reason for that
    unrepeatable: str = ""  # torch's warning, if the judge used a kernel whose results vary


_open = [Tally()]


@contextmanager
def counting() -> Iterator[Tally]:
    """What is compared inside counts for this tally, and for no outer one."""
    _open.append(Tally())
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


def compared() -> None:
    _open[-1].comparisons += 1


def judge_varies(warning: str) -> None:
    """Tolerances assume that equal inputs give equal results, so from now on a difference shows nothing."""
    _open[-1].unrepeatable = warning


def went_without(owner: str) -> None:
    _open[-1].lacking |= {owner}


def refused(owner: str = "") -> None:
    _open[-1].refused = True
    if owner:
        _open[-1].refused_for |= {owner}


def missed(owner: str, left_to: str = "") -> None:
    _open[-1].missed |= {owner}
    _open[-1].left_to = left_to or _open[-1].left_to
