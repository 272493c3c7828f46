"""Tells a load that refuses a checkpoint from one that breaks by accident."""

from torch.distributed.checkpoint import CheckpointException

LOAD_ERRORS = (Exception, CheckpointException)  # the second is no Exception
_ACCIDENTS = (NameError, AttributeError, TypeError, ImportError)


def unwrapped(error: BaseException) -> BaseException:
    """`torch.distributed.checkpoint` wraps the ranks' errors in one that says nothing. An accident comes first."""
    if not isinstance(error, CheckpointException) or not error.failures:
        return error
    inner = [unwrapped(failure) for _, (failure, _) in sorted(error.failures.items())]
    return next(filter(is_accident, inner), inner[0])


def is_accident(error: BaseException) -> bool:
    return isinstance(error, _ACCIDENTS)
