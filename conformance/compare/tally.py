"""Counts what a check compares, so that a case that looked at nothing is not taken for one that passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from conformance.errors import Inapplicable, Mismatch


@dataclass
class Tally:
    """What one case has compared so far, and what it left out. The sets hold clause ids."""

    comparisons: int = 0
    missed: frozenset[str] = frozenset()  # the clauses whose requirement the case never got to test
    left_to: str = ""  # the clause that the implementation breaks, if that is why one was missed
    lacking: frozenset[str] = frozenset()  # the clauses whose features the implementation lacks, and the case skipped
    refused: bool = False  # whether the implementation refused something that it is allowed to refuse
    refused_for: frozenset[str] = frozenset()  # the clauses whose feature was the only reason for that
    unrepeatable: str = ""  # torch's warning, if the expected values come from a nondeterministic kernel


_open = [Tally()]


@contextmanager
def counting() -> Iterator[Tally]:
    """What is compared inside counts for this tally, and for no outer one."""
    _open.append(Tally())
    try:
        yield _open[-1]
    except Mismatch as mismatch:
        warning = _open[-1].unrepeatable
        if warning:
            raise Inapplicable(
                f"the judge does not repeat itself ({warning}), so it cannot judge: {mismatch}"
            ) from None
        raise
    finally:
        _open.pop()


def compared() -> None:
    """Counts one comparison."""
    _open[-1].comparisons += 1


def judge_varies(warning: str) -> None:
    """The expected values come from a nondeterministic kernel, so from now on a difference proves nothing."""
    _open[-1].unrepeatable = warning


def went_without(owner: str) -> None:
    """The case skipped a feature of the clause `owner`, because the implementation lacks it."""
    _open[-1].lacking |= {owner}


def refused(owner: str = "") -> None:
    """The implementation refused the case, as it may. `owner` is the clause whose feature was the only reason."""
    _open[-1].refused = True
    if owner:
        _open[-1].refused_for |= {owner}


def missed(owner: str, left_to: str = "") -> None:
    """The case did not get to test the clause `owner`, perhaps because the implementation breaks `left_to`."""
    _open[-1].missed |= {owner}
    _open[-1].left_to = left_to or _open[-1].left_to
