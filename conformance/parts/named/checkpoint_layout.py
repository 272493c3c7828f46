"""Detects checkpoints with a custom layout, such as flat keys, or indices with the names beside them.

Clauses that read or edit a checkpoint fail such an optimizer. The others load the checkpoint unread, and inspect the
live optimizer instead. That hides no fault, because `named.save.format` fails in any case.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from conformance import causes
from conformance.clauses.subject import Subject
from conformance.compare import tally
from conformance.errors import Mismatch


def has_custom_layout(subject: Subject, checkpoint: Any) -> bool:
    """An optimizer that has the standard layout in the simplest case must have it in every case."""
    if _is_standard(checkpoint):
        return False
    return _simplest_checkpoint_is_custom(subject.impl.NamedOptimizer, subject.device)


def require_standard_layout(subject: Subject, checkpoint: Any) -> None:
    if has_custom_layout(subject, checkpoint):
        message = "its checkpoints have another layout than 'state' and 'param_groups' by name"
        raise Mismatch(message, cause=causes.OTHER_LAYOUT)


def can_read_checkpoint(subject: Subject, checkpoint: Any) -> bool:
    """For a check that can go on without reading it. The certificate counts the cases that had to."""
    if has_custom_layout(subject, checkpoint):
        tally.went_without("named.save.format")
        return False
    return True


def _is_standard(checkpoint: Any) -> bool:
    if not isinstance(checkpoint, Mapping):
        return False
    state, groups = checkpoint.get("state"), checkpoint.get("param_groups")
    if not isinstance(state, Mapping) or not isinstance(groups, list | tuple):
        return False
    for name, entry in state.items():
        if not isinstance(name, str) or not isinstance(entry, Mapping):
            return False
    for group in groups:
        if not isinstance(group, Mapping) or "params" not in group:
            return False
        if not all(isinstance(name, str) for name in group["params"]):
            return False
    return True


@cache
def _simplest_checkpoint_is_custom(named_optimizer: Any, device: torch.device) -> bool:
    try:
        params = {name: torch.nn.Parameter(torch.ones(2, device=device)) for name in "ba"}
        optimizer = named_optimizer(params, torch.optim.Adam, None, lr=0.1)
        for param in params.values():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return not _is_standard(optimizer.state_dict())
    except Exception:
        return False  # the check then expects the standard layout, and reports what it finds
