"""Tells a load that refuses a checkpoint from one that breaks by accident."""

from torch.distributed.checkpoint import CheckpointException

LOAD_ERRORS = (Exception, CheckpointException)  # the second is no Exception
_ACCIDENTS = (NameError, AttributeError, TypeError, ImportError)


def unwrapped(error: BaseException) -> BaseException:
    """`torch.distributed.checkpoint` wraps the ranks' errors in its own. Returns an accident, or else the first."""
    if not isinstance(error, CheckpointException) or not error.failures:
        return error
    by_rank = []
    for rank in sorted(error.failures):
        failure, _ = error.failures[rank]
        by_rank.append(unwrapped(failure))
    for failure in by_rank:
        if is_accident(failure):
            return failure
    return by_rank[0]


def is_accident(error: BaseException) -> bool:
    """Whether the type of the error shows a bug, and not a check of the input."""
    return isinstance(error, _ACCIDENTS)
