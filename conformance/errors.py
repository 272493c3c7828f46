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
    """An argument makes no sense, or the code to check cannot be loaded. A command exits with 2.

    It is no verdict on the code: correct the call, and run it again.

    Args:
        message: Which value is wrong, and what is accepted. `str(error)` returns it.

    Examples:
        >>> import torchcert
        >>> try:
        ...     torchcert.clause_tests("reference", level="all")
        ... except torchcert.UsageError as error:
        ...     print(error)
        level must be one of core, strict, not 'all'
    """


class CannotRun(Exception):
    """A check could not run, through no fault of the code under test. A command exits with 3.

    The machine may lack the device, for example, or a source file changed during the run. The check has neither
    passed nor failed.

    Args:
        message: What stood in the way. `str(error)` returns it.

    Examples:
        To skip a test on a machine that cannot run it:

        >>> import pytest, torch, torchcert
        >>> def test_adamw_resumes_on_cuda():
        ...     try:
        ...         torchcert.check_optimizer(torch.optim.AdamW, device="cuda")
        ...     except torchcert.CannotRun as error:
        ...         pytest.skip(str(error))
    """


class Inapplicable(Exception):
    """Plain PyTorch, which gives the expected values, rejects this case. It says nothing about the implementation."""


class Interruption(Exception):
    """Stands for an exception from a user's own closure, hook or forward, which the user catches before going on."""


def interrupt(*_: object) -> None:
    raise Interruption


class Mismatch(AssertionError):
    """The implementation did something other than the clause requires.

    `errors` holds (error, tolerance) for each step, where the difference is numeric. `moment` says when in the case it
    was found. If several ranks find a mismatch, the earliest is reported, because the others may be its effects.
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
    """Report a wrong value that is found in this block as lost state. For checks of a checkpoint, or after a load."""
    try:
        yield
    except Mismatch as mismatch:
        if applies and mismatch.cause == causes.WRONG_VALUE:
            mismatch.cause = causes.LOST_VALUE
        raise


def is_worded_assert(error: BaseException) -> bool:
    """Whether this is an implementation's `assert` with a message, which counts as a refusal. A bare one is a bug."""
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
    moment: tuple[int, ...] = ()  # as in `Mismatch`
    settled: bool = False  # whether the process group is still usable: see `settled()`
    calls: list[str] = field(default_factory=list)  # the transcript

    @property
    def gravity(self) -> tuple[bool, int, bool]:
        """A sort key for the most severe first: silent failures, then by harm, then hangs and crashes."""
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
