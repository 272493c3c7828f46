"""What a failure is called, and what harm it does. Both are set where the failure is raised.

Known-failure files hold the names, which makes them a stored format. A name has nothing in it that depends on the
case: no number, no path and no name of a parameter.
"""

from typing import NamedTuple

HARMS = ("wrong-numbers", "lost-state", "raises", "not-offered")  # the most severe first
WRONG_NUMBERS, LOST_STATE, RAISES, NOT_OFFERED = HARMS


class Cause(NamedTuple):
    name: str
    harm: str


WRONG_VALUE = Cause("wrong value", WRONG_NUMBERS)
LOST_VALUE = Cause("wrong value", LOST_STATE)  # in a checkpoint, or after a load
ACCEPTED_ARGUMENT = Cause("accepted", NOT_OFFERED)
ACCEPTED_CHECKPOINT = Cause("accepted", LOST_STATE)
OTHER_INTERFACE = Cause("other interface", NOT_OFFERED)
OTHER_LAYOUT = Cause("other checkpoint layout", NOT_OFFERED)
REFUSAL_BY_SOME_RANKS = Cause("refusal by some ranks", RAISES)
HANG = Cause("hang", RAISES)
CRASH = Cause("crash", RAISES)


def refusal_by(error: BaseException) -> Cause:
    """The implementation may reject this input, but the type of its exception shows a bug and not a check."""
    return Cause(f"refusal by {type(error).__name__}", RAISES)
