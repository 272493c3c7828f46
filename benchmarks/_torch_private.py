"""Every private name of torch that the benchmarks rely on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves


@contextmanager
def operators_unrecorded() -> Iterator[None]:
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def allocations(profile: Any) -> list[int]:
    """Bytes taken (positive) and given back (negative), in order."""
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def multi_process_test_case() -> Any:
    """Imported late: it takes seconds, changes torch's global flags and needs `expecttest`."""
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    return MultiProcessTestCase
