"""Checkpoints with a layout of their own, such as flat keys, or indices with the names beside them.

The clauses that read or edit a checkpoint fail such an optimizer. The others hand back what they were given, and look
at the live optimizer instead. No fault escapes that way, because `named.save.format` is among those that fail.
"""

import contextlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from conformance import causes
from conformance.clauses.subject import Subject
from conformance.compare import tally
from conformance.errors import Mismatch

OWNER = "named.save.format"


def is_other(subject: Subject, checkpoint: Any) -> bool:
    """An optimizer that has the usual layout in the plainest case is held to it in every case."""
    return not _is_usual(checkpoint) and _plainest_is_other(subject.impl.NamedOptimizer, subject.device)


def require_usual(subject: Subject, checkpoint: Any) -> None:
    if is_other(subject, checkpoint):
        message = "its checkpoints have another layout than 'state' and 'param_groups' by name"
        raise Mismatch(message, cause=causes.OTHER_LAYOUT)


def goes_unread(subject: Subject, checkpoint: Any) -> bool:
    """As `is_other`, for a check that goes on without reading it. The certificate counts such cases."""
    if other := is_other(subject, checkpoint):
        tally.went_without(OWNER)
    return other


def _is_usual(checkpoint: Any) -> bool:
    if not isinstance(checkpoint, Mapping):
        return False
    state, groups = checkpoint.get("state"), checkpoint.get("param_groups")
    return (
        isinstance(state, Mapping)
        and all(isinstance(name, str) and isinstance(entry, Mapping) for name, entry in state.items())
        and isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
        and all(isinstance(name, str) for group in groups for name in group["params"])
    )


@cache
def _plainest_is_other(build: Any, device: torch.device) -> bool:
    with contextlib.suppress(Exception):  # then it is held to the usual one, and the check says what it finds
        params = {name: torch.nn.Parameter(torch.ones(2, device=device)) for name in "ba"}
        optimizer = build(params, torch.optim.Adam, None, lr=0.1)
        for param in params.values():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return not _is_usual(optimizer.state_dict())
    return False
