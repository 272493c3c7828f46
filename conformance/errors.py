"""The ways in which a check or a run ends early."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from conformance import causes
from conformance.causes import Cause

ErrorT = TypeVar("ErrorT", bound=BaseException)
Kind = Literal["mismatch", "error", "hang", "crash"]
KINDS: tuple[Kind, ...] = ("mismatch", "error", "hang", "crash")


class UsageError(Exception):
    """The user asked for something that makes no sense, or the implementation cannot be loaded. Exit 2."""


class CannotRun(Exception):
    """Something asked for could not run, through no fault of the implementation. Exit 3."""


class Inapplicable(Exception):
    """The trusted side rejects this case, so it says nothing about the implementation."""


class Interruption(Exception):
    """What a user's own closure, hook or forward raises. The user catches it, and goes on."""


def interrupt(*_: object) -> None:
    raise Interruption


class Mismatch(AssertionError):
    """The implementation did something other than the clause requires.

    `errors` holds (error, tolerance) for each step, where the difference is numeric. Of the mismatches of several
    ranks, the one with the least `moment` is reported, because the others may be its effects.
    """

    def __init__(
        self,
        message: str,
        errors: list[tuple[float, float]] | None = None,
        moment: tuple[int, ...] = (),
        *,
        cause: Cause = causes.WRONG_VALUE,
    ) -> None:
        super().__init__(message)
        self.errors, self.moment, self.cause = errors or [], moment, cause


@contextmanager
def about_saved_state(applies: bool = True) -> Iterator[None]:
    """A wrong value that is found inside lies in a checkpoint or follows a load, so its harm is lost state."""
    try:
        yield
    except Mismatch as mismatch:
        if applies and mismatch.cause == causes.WRONG_VALUE:
            mismatch.cause = causes.LOST_VALUE
        raise


def is_worded_assert(error: BaseException) -> bool:
    """An implementation's `assert` with a message, which is a way to refuse. A bare one is an accident."""
    return isinstance(error, AssertionError) and not isinstance(error, Mismatch) and bool(str(error).strip())


@dataclass
class Failure:
    """What went wrong on one rank, as plain data. `details` is a stack, and the tail of the rank's output."""

    kind: Kind
    message: str
    cause: Cause
    rank: int = 0
    details: str = ""
    origin: str = ""  # of an exception: the file and line of the implementation's innermost call
    errors: list[tuple[float, float]] = field(default_factory=list)
    moment: tuple[int, ...] = ()
    settled: bool = False
    calls: list[str] = field(default_factory=list)  # the transcript

    @property
    def gravity(self) -> tuple[bool, int, bool]:
        """Sorts the gravest first: what is silent before what is loud, and a hang or a crash before an exception."""
        loud = self.kind != "mismatch" or self.cause.harm == causes.RAISES
        return loud, causes.HARMS.index(self.cause.harm), self.kind not in ("hang", "crash")


def settled(error: ErrorT) -> ErrorT:
    """Marks an error that leaves no collective half done, so that the ranks can go on in the same process group."""
    vars(error)["torchcert_settled"] = True
    return error


def is_settled(error: BaseException) -> bool:
    return "torchcert_settled" in vars(error)


def attach_calls(error: BaseException, calls: list[str]) -> None:
    """Keeps the transcript of a case with the error that ended it."""
    vars(error)["torchcert_calls"] = calls


def calls_before(error: BaseException) -> list[str]:
    return vars(error).get("torchcert_calls", [])


class RankFailed(Exception):
    """A function that ran on ranks did not return on all of them."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"rank {failure.rank}: {failure.kind}: {failure.message}\n{failure.details}".rstrip())
        self.failure = failure
